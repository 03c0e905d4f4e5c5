"""The finite Markov decision process: labels, dynamics and an initial distribution."""

from __future__ import annotations  # so that inspect.signature needs no deferred import

import hashlib
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self, overload

import numpy as np
from numpy.typing import ArrayLike

from grapery.core.arrays import Array, make_read_only
from grapery.core.errors import InputError
from grapery.core.grid import VariableGrid
from grapery.core.labeled_data import align_to_labels
from grapery.core.labels import GridLayout, Labels, validate_labels
from grapery.core.memory import require_memory
from grapery.core.validation import require_flag, validate_model_discount
from grapery.linalg.sparse import SparseRows
from grapery.models.dead_ends import find_dead_ends, get_factors, restrict_dynamics
from grapery.models.dynamics import Dynamics, SparseDynamics
from grapery.models.equations.end_flag import remove_end_variable
from grapery.models.equations.specification import EquationModel
from grapery.models.equations.stages import Stage
from grapery.models.from_arrays import (
    compute_expected_rewards,
    format_layout_hint,
    parse_rewards,
    parse_transition_array,
    require_layout,
)
from grapery.models.initial_distribution import parse_initial_distribution
from grapery.models.outcomes import MEAN_REWARDS_HINT, OutcomeList, list_outcomes, validate_outcomes
from grapery.models.reward_sources import MergedSearch, TabulatedEquations
from grapery.models.shared_buffer import SharedBuffer, compute_array_checksum, copy_or_share_rows
from grapery.models.validation import (
    InvalidRowError,
    assemble_dynamics,
    describe_pair,
    parse_terminal_mask,
    validate_termination,
)

# Modules that only some constructors need are imported on use, to keep start-up fast.
if TYPE_CHECKING:
    from scipy.sparse import csr_array, sparray

    from grapery.logs.log import Log
    from grapery.models.equations.factors import ModelFactors
    from grapery.models.semi_markov import Timing

type MatrixLike = ArrayLike | sparray

_BYTES_PER_PAIR = 64  # to aggregate an outcome list
_NO_STATES = make_read_only(np.empty(0, np.int64))


class MDP:
    """A finite Markov decision process, which is validated as it is built.

    The constructor takes arrays. `from_equations`, `from_function`, `from_rates`, `from_log` and `load` build a model
    in other ways. A row of probabilities within 1e-5 of summing to 1 is rescaled, and one further off is rejected.

    Args:
        transitions: dense [S, A, S], or SciPy sparse [S*A, S] with row `s*A + a`. Above 262,144 entries the
            probabilities are shared and not copied, and using the model raises an error once they have been changed.
        rewards: [S, A], where -inf marks an illegal action; or [S]; or shaped like `transitions`. A state with no
            legal action is worth -inf.
        discount: from 0 to 1, with no default. At 1, episodes must be able to end. Over a horizon it may be above 1,
            and below 1.5.
        terminal: the states that are worth 0, as indices or as a mask [S]. Their rows are ignored.
        initial: the start distribution, as [S] or a mapping by label. The default is uniform.
        termination: [S, A], the probability that the episode ends, which the row of `transitions` then lacks.
        states: the labels of the states, in array order. The default is 0, 1, 2 and so on.
        actions: the labels of the actions, likewise.
        layout: "ASS" for a dense [A, S, S] or a list of A matrices, as pymdptoolbox has them; "SSA" for the [S, S, A]
            of MATLAB and R.
        minimize: whether `rewards` holds costs, with inf for an illegal action. Results are then in costs too.
        durations: how long each step takes, as in `with_durations`.

    Attributes:
        states: the labels of the states. For a model from equations they are named tuples, made on demand.
        actions: the labels of the actions.
        terminal: the indices of the terminal states.
        minimize: whether the model has costs to minimise.
        counts: for a model from a log, [S, A], the number of samples behind each row. Otherwise None.
        equations: for a model from equations, its `EquationModel`. It is None for any other model, for one that was
            loaded or unpickled, and once the rewards or durations have been replaced.
    """

    states: Labels
    actions: Labels
    terminal: Array
    dynamics: Dynamics
    row_adjustment: float  # the largest deviation of an input row's sum from 1
    minimize = False
    grid_layout: GridLayout | None = None  # for plots
    factors: ModelFactors | None = None  # of a model from equations
    equations: EquationModel | None = None
    timing: Timing | None = None  # of a semi-Markov model
    counts: Array | None = None
    rewards_vary_by_outcome = False
    has_averaged_rewards = False  # `rewards` are means over shocks, of which `outcomes` knows nothing
    has_merged_rewards = False  # `outcomes` has each successor's mean reward, as in a large model from functions
    _reward_source: TabulatedEquations | MergedSearch | None = None  # unlike `equations`, kept by `restrict`
    fitted_on: str | None = None  # for an empirical model, the fingerprint of its log
    _initial: Array | None = None
    _entry_rewards: Array | None = None  # one for each entry of the transition matrix
    _shared_buffer: SharedBuffer | None = None
    _reward_checksum: int | None = None  # of the reward table, if `with_rewards` computed it

    def __init__(
        self,
        transitions: MatrixLike,
        rewards: MatrixLike,
        discount: float | None = None,
        terminal: ArrayLike | None = None,
        initial: object = None,
        termination: ArrayLike | None = None,
        states: Iterable[Hashable] | None = None,
        actions: Iterable[Hashable] | None = None,
        *,
        layout: str = "SAS",
        minimize: bool = False,
        durations: object = None,
    ) -> None:
        discount = validate_model_discount(discount)
        require_layout(layout)
        rows, n_states, n_actions = parse_transition_array(transitions, "transitions", layout)
        self.states = validate_labels(states, n_states, "states")
        self.actions = validate_labels(actions, n_actions, "actions")
        rewards = align_to_labels(rewards, self.states, self.actions)
        if termination is not None:
            termination = validate_termination(termination, self.states, self.actions)
        self.minimize = require_flag("minimize", minimize)
        reward_table, transition_rewards = parse_rewards(rewards, (n_states, n_actions), layout, self.minimize)
        # Equal rows with different termination probabilities are rescaled differently, so they cannot share storage.
        rows, shares_buffer = copy_or_share_rows(rows, deduplicate=termination is None)
        terminal_mask = None if terminal is None else parse_terminal_mask(terminal, self.states)
        self.terminal = _to_state_indices(terminal_mask)
        try:
            self.dynamics, self.row_adjustment, self._shared_buffer, has_illegal_pairs = assemble_dynamics(
                rows,
                reward_table,
                discount,
                terminal_mask,
                termination,
                self.describe_pair,
                shares_buffer,
                self.minimize,
            )
        except InvalidRowError as error:
            raise InputError(f"{error}{format_layout_hint(transitions, layout)}") from None
        if initial is not None:
            self._initial = parse_initial_distribution(initial, self.states)
        if transition_rewards is not None:
            self._set_transition_rewards(transition_rewards)
        elif not has_illegal_pairs:
            self.dead_ends = _NO_STATES  # saves a pass over the rewards in every solve
        if durations is not None:
            self.timing = self.with_durations(durations).timing

    def _set_transition_rewards(self, transition_rewards: SparseRows) -> None:
        dynamics = self.dynamics.to_sparse()
        self.rewards_vary_by_outcome = True
        dynamics.rewards, self._entry_rewards = compute_expected_rewards(
            dynamics.rows, transition_rewards, dynamics.shape, self.describe_pair
        )
        if (illegal := np.isneginf(dynamics.rewards)).any():
            dynamics.rows = dynamics.rows.with_empty_rows(illegal.ravel())

    @classmethod
    def from_validated(
        cls,
        dynamics: Dynamics,
        states: Labels,
        actions: Labels,
        *,
        terminal_mask: Array | None,
        row_adjustment: float,
        minimize: bool,
        outcomes: OutcomeList | None = None,
    ) -> MDP:
        """Wrap parts that are already validated. `outcomes` is the outcome list that `dynamics` aggregates, if any."""
        mdp = cls.__new__(cls)
        mdp.dynamics = dynamics
        mdp.states = states
        mdp.actions = actions
        mdp.terminal = _to_state_indices(terminal_mask)
        mdp.row_adjustment = row_adjustment
        mdp.minimize = minimize
        if outcomes is not None:
            mdp.rewards_vary_by_outcome = True
            mdp._outcomes = outcomes
        return mdp

    @classmethod
    def from_function(
        cls,
        actions: Callable[[Any], object] | Iterable[Hashable],
        outcomes: Callable[[Any, Any], object],
        start: object,
        discount: float | None = None,
        *,
        minimize: bool = False,
        vectorized: bool = False,
        max_states: int | None = None,
        max_outcomes: int | None = None,
        progress: bool | None = None,
    ) -> MDP:
        """Build the model of every state that can be reached from `start`. States and actions are any hashable objects.

        Args:
            actions: a function from a state to its actions, which is empty for a terminal state; or one list for
                every state.
            outcomes: a function from a state and an action to `(probability, next state, reward)` for each outcome. A
                fourth entry, if true, ends the episode.
            start: a state, a list of states, or a mapping from states to probabilities.
            discount: as for `MDP`.
            minimize: whether the rewards are costs.
            vectorized: whether the functions take many states at once. Each number in a state is then an array, and
                `actions` returns `{action: mask of the states where it is legal}`.
            max_states: the number of states at which the search raises an error. The default is 1 million, or
                10 million if vectorized.
            max_outcomes: the same for outcomes. The default is 20 million, or 100 million if vectorized.
            progress: whether to show a progress bar. By default, one appears on a terminal during long work.
        """
        from grapery.models.from_function import enumerate_reachable_states

        discount = validate_model_discount(discount)
        search, initial, repeat_search = enumerate_reachable_states(
            actions, outcomes, start, vectorized, max_states, max_outcomes, progress
        )
        mdp = build_model_from_outcomes(search.outcomes, discount, search.states, search.actions, initial, minimize)
        if search.has_merged_rewards:
            mdp.has_merged_rewards = True
            mdp._reward_source = MergedSearch(repeat_search, mdp.minimize)
        return mdp

    @classmethod
    def from_rates(
        cls,
        actions: Callable[[Any], object] | Iterable[Hashable],
        events: Callable[[Any, Any], object],
        start: object,
        reward_rate: Callable[[Any, Any], float] | None = None,
        interest: float = 0.0,
        minimize: bool = False,
        *,
        max_states: int | None = None,
        max_outcomes: int | None = None,
        progress: bool | None = None,
    ) -> MDP:
        """Build a model in continuous time, of every state that can be reached from `start`.

        An action is chosen after each event. The model's `rewards` are for each unit of time, lump sums included, and
        its `durations` are the mean times to the next event.

        Args:
            actions: as in `from_function`.
            events: a function from a state and an action to `(rate, next state, lump reward)` for each event. A fourth
                entry, if true, ends the episode.
            start: as in `from_function`.
            reward_rate: a function from a state and an action to the reward for each unit of time.
            interest: a time t is discounted by `exp(-interest * t)`.
            minimize: whether the rewards are costs.
            max_states: as in `from_function`.
            max_outcomes: as in `from_function`.
            progress: as in `from_function`.
        """
        from grapery.models.semi_markov import JumpChainBuilder, attach_transition_rates, validate_interest

        interest = validate_interest(interest)
        builder = JumpChainBuilder(events, reward_rate, minimize)
        jump_chain = cls.from_function(
            actions,
            builder.list_outcomes,
            start,
            math.exp(-interest),
            minimize=minimize,
            max_states=max_states,
            max_outcomes=max_outcomes,
            progress=progress,
        )
        return attach_transition_rates(jump_chain, *builder.tabulate_rates(jump_chain), interest)

    @classmethod
    def from_equations(
        cls,
        step: Callable[[Any, Any, Any], object] | Sequence[Stage],
        states: Mapping[str, object],
        actions: Mapping[str, object],
        shocks: Mapping[str, object] | None = None,
        discount: float | None = None,
        *,
        observed_shocks: Mapping[str, object] | None = None,
        minimize: bool = False,
        legal: Callable[[Any, Any], object] | None = None,
        terminal: Callable[[Any], object] | None = None,
        initial: object = None,
        progress: bool | None = None,
    ) -> MDP:
        """Build a model from a rule that is written as array expressions. The solvers detect and use its structure.

        The functions take named tuples `s`, `a` and `w`, which hold the state, the action and the shocks. Each field is
        an array on an axis of its own. The functions must work entry by entry, and may be called many times, from
        several threads. States and actions enumerate their variables in order, with the last changing fastest.

        Args:
            step: a function from `(s, a, w)` to a pair: the next state as `{name: value}`, and the reward. A reward may
                be a tuple of terms that add up, which saves work if each depends on few variables. A list of
                `Stage` describes several events within a period.
            states: each state variable's values, by name: a range, a list of numbers or of text, or
                `Continuous(points)`.
            actions: each action variable's values, by name.
            shocks: each shock's `(values, probabilities)`, by name. The probabilities are [N], or a function of `(s, a,
                w)`. The module `shocks` makes such pairs from distributions.
            discount: as for `MDP`.
            observed_shocks: rejected, like a `ContinuousAction` or a function as the discount. Use `EquationModel`.
            minimize: whether the rewards are costs.
            legal: a function from `(s, a)` to a mask of the legal actions, or to a tuple of masks that must all hold.
            terminal: a function from `s` to a mask of the states that are worth 0.
            initial: the start: a state, a mapping from states to probabilities, an array, or a function from `s` to
                weights. The default is uniform.
            progress: whether to show a progress bar. By default, one appears on a terminal during long work.
        """
        equations = EquationModel(
            step,
            states,
            actions,
            shocks,
            discount,
            observed_shocks=observed_shocks,
            minimize=minimize,
            legal=legal,
            terminal=terminal,
            initial=initial,
            progress=progress,
        )
        return tabulate_if_equations(equations)

    @classmethod
    def from_log(cls, log: Log, discount: float | None = None) -> MDP:
        """Build a log's empirical model, from its frequencies, mean rewards and start states.

        An action that the log never shows in a state is illegal there, so a state in which it shows none is terminal.
        Solving this model ignores sampling error. `learn` and `evaluate` on the log itself account for it, and so does
        `robust=L1(model.radii())`.

        Args:
            log: a `Log` that has states.
            discount: as for `MDP`.
        """
        from grapery.models.empirical import compute_log_statistics

        statistics = compute_log_statistics(log)
        mdp = build_model_from_outcomes(
            statistics.outcomes, discount, statistics.states, statistics.actions, statistics.initial
        )
        mdp.counts = statistics.pair_counts
        mdp.fitted_on = statistics.fingerprint
        return mdp

    def radii(self, confidence: float = 0.95) -> Array:
        """For a model from a log, the radii [S, A] for `L1` within which the true rows lie.

        They allow for successors that the log never shows, counted as one more outcome of each row. They do not cover
        the noise in the mean rewards.

        Args:
            confidence: the probability that all the true rows lie within their radii at once.
        """
        from grapery.models.empirical import compute_l1_radii

        if self.counts is None:
            raise InputError(
                "this model has no counts to take radii from; build it with MDP.from_log, or pass a radius"
            )
        successor_counts = np.bincount(self.outcomes.pair, minlength=self.counts.size).reshape(self.counts.shape)
        return compute_l1_radii(self.counts, successor_counts + 1, confidence)

    def require_unchanged(self) -> None:
        """Raise `InputError` if the caller has modified transition probabilities that this model shares."""
        if self._shared_buffer is not None:
            self._shared_buffer.require_unchanged()

    def get_lazily_verified_dynamics(self) -> SparseDynamics | None:
        """Return dynamics whose `create_row_verifier` replaces `require_unchanged`, or None if that saves no work."""
        buffer = self._shared_buffer
        if buffer is None or not buffer.row_checksums.size or not self.dynamics.has_explicit_rows:
            return None
        dynamics = self.dynamics.to_sparse()
        return replace(dynamics, unverified_buffer=buffer) if dynamics.rows is buffer.rows else None

    def require_unit_steps(self, operation: str) -> None:
        if self.timing is not None:
            raise InputError(
                f"{operation} cannot honour a model's durations or rates; use solve or evaluate, with a discount or "
                "for the average, or build a model with steps of equal length"
            )

    def require_no_dead_ends(self, use: str) -> None:
        if self.dead_ends.size:
            raise InputError(
                f"state {self.states[int(self.dead_ends[0])]!r} has no legal action, and {use} needs one in every "
                "state; add an action with a finite penalty there, or use solve or evaluate"
            )

    def get_reward_equations(self, operation: str) -> EquationModel:
        """Return the equations of a model that `has_averaged_rewards`. Raise if it was loaded without them."""
        source = self._get_reward_source(operation)
        assert isinstance(source, TabulatedEquations)
        return source.model

    def require_unchanged_equations(self, operation: str) -> None:
        """Raise `InputError` if the model's equations no longer give its tables."""
        if isinstance(self._reward_source, TabulatedEquations):
            self._reward_source.require_unchanged(operation)

    def _get_reward_source(self, operation: str) -> TabulatedEquations | MergedSearch:
        if self._reward_source is None:
            raise InputError(
                f"{operation} needs the reward of each outcome, and a model that was loaded or unpickled has only "
                f"their means; build it from its equations or functions or, {MEAN_REWARDS_HINT}"
            )
        return self._reward_source

    def with_outcome_rewards(self, operation: str, keep_distinct_rewards: bool = False) -> Self:
        """Return the model whose `outcomes` have each successor's mean reward, or each of its distinct rewards."""
        if self.has_merged_rewards and keep_distinct_rewards:
            source = self._get_reward_source(operation)
            assert isinstance(source, MergedSearch)
            return self._with_outcomes(source.list_distinct_outcomes(self._outcomes, operation))
        if not self.has_averaged_rewards:
            return self
        from grapery.models.equations.outcome_rewards import enumerate_outcomes
        from grapery.models.reward_tables import compute_active_pairs

        assert isinstance(self.states, VariableGrid) and isinstance(self.actions, VariableGrid)
        equations = self.get_reward_equations(operation)
        self.require_unchanged_equations(operation)
        pairs = np.flatnonzero(compute_active_pairs(self))
        return self._with_outcomes(
            enumerate_outcomes(equations, self.states, self.actions, pairs, operation, keep_distinct_rewards)
        )

    def _with_outcomes(self, outcomes: OutcomeList) -> Self:
        mdp = copy(self)
        mdp._outcomes = outcomes
        mdp.rewards_vary_by_outcome = True
        mdp.has_averaged_rewards = mdp.has_merged_rewards = False
        return mdp

    def reject_discount_above_one(self, operation: str, hint: str = "lower it") -> None:
        if self.discount > 1:
            raise InputError(f"discount is {self.discount:g}, and {operation} needs one from 0 to 1; {hint}")

    def compute_digest(self) -> str:
        """Return the SHA-256 digest of the rewards and transitions. Checkpoints store it, so it must not change."""
        self.require_unchanged()
        digest = hashlib.sha256()
        for array in self._list_arrays(packed=True):
            digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()

    def compute_checksum(self) -> int:
        """Return a hash of the discount and the arrays, valid within one process. It costs far less than the digest."""
        rewards, *arrays = self._list_arrays(packed=False)
        known_checksum = self._reward_checksum
        reward_checksum = compute_array_checksum(rewards) if known_checksum is None else (known_checksum, b"")
        return hash((self.discount, reward_checksum, *map(compute_array_checksum, arrays)))

    def _list_arrays(self, packed: bool) -> Iterable[Array]:
        """Return the arrays that define the rewards and transitions. With `packed`, rows are in canonical storage."""
        if self.factors is not None:
            return self.factors.list_digest_arrays() if packed else self.factors.list_arrays()
        rows = self.dynamics.to_sparse().rows
        return self.rewards, *(rows.pack() if packed else rows)

    def describe(self) -> str:
        sizes = f"{self.n_states:,} states, {self.n_actions:,} actions"
        return f"{sizes}, costs to minimise" if self.minimize else sizes

    def describe_pair(self, row: int) -> str:
        """Return the indices and labels of row s*A + a, for an error message."""
        return describe_pair(self.states, self.actions, row)

    def apply_objective_sign(self, values: Any) -> Any:
        """Convert numbers or arrays between the rewards that solvers maximise and the user's units. None stays None."""
        return 0 - values if self.minimize and values is not None else values

    @property
    def n_states(self) -> int:
        """The number of states, S."""
        return len(self.states)

    @property
    def n_actions(self) -> int:
        """The number of actions, A."""
        return len(self.actions)

    @property
    def shape(self) -> tuple[int, ...]:
        """The sizes of the state variables, so that `values.reshape(mdp.shape)` has an axis for each."""
        return self.states.shape if isinstance(self.states, VariableGrid) else (self.n_states,)

    @property
    def discount(self) -> float:
        """The discount for one step or, with durations or rates, for one unit of time."""
        return self.dynamics.discount

    @property
    def rewards(self) -> Array:
        """[S, A]: the expected rewards, with -inf for an illegal action. A model of costs holds them negated."""
        return self.dynamics.rewards

    @property
    def costs(self) -> Array:
        """[S, A]: the expected costs, which are minus `rewards`, with inf for an illegal action."""
        return make_read_only(0 - self.rewards)

    @property
    def legal(self) -> Array:
        """[S, A]: whether each action is legal in each state."""
        return make_read_only(self.rewards > -np.inf)

    @property
    def transitions(self) -> csr_array:
        """A SciPy sparse [S*A, S] copy of the validated rows. A model from equations builds it if it fits."""
        self.require_unchanged()
        return self.dynamics.to_sparse().rows.to_scipy(self.n_states)

    @property
    def termination(self) -> Array:
        """[S, A]: the probability that the episode ends."""
        termination = self.dynamics.to_sparse().termination if self.dynamics.can_terminate else None
        return make_read_only(np.zeros(self.dynamics.shape) if termination is None else termination.view())

    @property
    def durations(self) -> Array:
        """[S, A]: how long each step takes on average."""
        return np.ones(self.dynamics.shape) if self.timing is None else self.timing.durations

    @property
    def has_entry_rewards(self) -> bool:
        """Whether rewards were passed in the shape of the transitions."""
        return self._entry_rewards is not None

    @property
    def initial(self) -> Array:
        """[S]: the start distribution."""
        return make_read_only(np.full(self.n_states, 1 / self.n_states)) if self._initial is None else self._initial

    @property
    def outcomes(self) -> OutcomeList:
        """The outcomes of the legal pairs, and for each dead end a self-loop with reward -inf."""
        self.require_unchanged()
        return self._outcomes.with_dead_ends(self.dead_ends, self.n_actions)

    @cached_property
    def dead_ends(self) -> Array:
        """The indices of the states with no legal action."""
        return find_dead_ends(self.dynamics)

    @cached_property
    def _outcomes(self) -> OutcomeList:
        return list_outcomes(self.dynamics.to_sparse(), self._entry_rewards)

    def with_discount(self, discount: float | None) -> Self:
        """The same model at another discount. It shares this one's arrays, and None keeps the discount."""
        if discount is None:
            return self
        mdp = copy(self)
        mdp.dynamics = self.dynamics.with_discount(validate_model_discount(discount))
        if self.equations is not None:
            mdp.equations = self.equations.with_discount(discount)
        return mdp

    def with_initial(self, initial: object) -> Self:
        """The same model with another start distribution: [S], or a mapping from labels to probabilities."""
        mdp = copy(self)
        mdp._initial = parse_initial_distribution(initial, self.states)
        if self.equations is not None:
            mdp.equations = self.equations.with_initial(initial)
        return mdp

    def with_rewards(self, rewards: object) -> Self:
        """The same model with other rewards. It shares the transitions, which are not checked again.

        Args:
            rewards: in any form that the constructor takes, or a function of a state and an action. An action that was
                illegal stays so. For a model of costs, use `with_costs`.
        """
        if self.minimize:
            raise InputError("this model has costs to minimise; use with_costs, as in mdp.with_costs(mdp.costs + 1)")
        return self._replace_rewards(rewards)

    def with_costs(self, costs: object) -> Self:
        """The same as `with_rewards`, for a model of costs."""
        if not self.minimize:
            raise InputError("this model has rewards to maximise; use with_rewards, or build it with minimize=True")
        return self._replace_rewards(costs)

    def _replace_rewards(self, values: object) -> Self:
        from grapery.models.reward_tables import parse_replacement_rewards

        rewards = parse_replacement_rewards(values, self)
        mdp = self.with_dynamics(self.dynamics.with_rewards(rewards.table))
        mdp.dead_ends = rewards.dead_ends
        mdp._reward_checksum = rewards.checksum
        return mdp

    def with_durations(self, durations: object) -> Self:
        """The same model with steps of unequal length, which makes it a semi-Markov model.

        A step's reward is received at its start, what follows is discounted by `discount ** duration`, and an average
        is for each unit of time.

        Args:
            durations: a number, [S], [S, A], or a function of a state and an action.
        """
        from grapery.models.semi_markov import parse_durations

        mdp = copy(self)
        mdp.timing = parse_durations(durations, self)
        mdp.equations = None
        return mdp

    def with_reward_table(self, table: Array, error: float = 0.0) -> Self:
        """Return the model that maximises the validated rewards `table` [S, A], which are accurate to `error`."""
        mdp = self.with_dynamics(self.dynamics.with_rewards(np.where(self.legal, table, -np.inf), error))
        mdp.minimize = False
        return mdp

    def with_dynamics(self, dynamics: Dynamics) -> Self:
        """Return the model with the same labels and initial distribution, and `dynamics` derived from its own."""
        mdp = copy(self)
        mdp.dynamics = dynamics
        mdp.factors = get_factors(dynamics)
        mdp.equations = mdp._reward_source = mdp._reward_checksum = None
        mdp.rewards_vary_by_outcome = mdp.has_averaged_rewards = mdp.has_merged_rewards = False
        for name in ("_entry_rewards", "_outcomes", "dead_ends"):
            vars(mdp).pop(name, None)
        return mdp

    def restrict(self, forbidden: Array | None, terminal_mask: Array) -> Self:
        """Make the pairs in `forbidden` [S, A] illegal, and then the states in `terminal_mask` [S] terminal."""
        forbidden = forbidden if forbidden is not None and forbidden.any() else None
        mdp = self.with_dynamics(restrict_dynamics(self.dynamics, forbidden, terminal_mask))
        mdp.terminal = make_read_only(np.union1d(self.terminal, np.flatnonzero(terminal_mask)))
        mdp.has_averaged_rewards, mdp.has_merged_rewards = self.has_averaged_rewards, self.has_merged_rewards
        mdp._reward_source = self._reward_source
        removed = np.broadcast_to(terminal_mask[:, None], self.dynamics.shape)
        removed = removed if forbidden is None else removed | forbidden
        if self.rewards_vary_by_outcome:
            mdp.rewards_vary_by_outcome = True
            mdp._entry_rewards = self._entry_rewards
            mdp._outcomes = self._outcomes.select(~removed.ravel()[self._outcomes.pair])
        if self.timing is not None:
            mdp.timing = replace(self.timing, durations=make_read_only(np.where(removed, 1.0, self.timing.durations)))
        return mdp

    def terminate_dead_ends(self) -> Self:
        """Return the model in which the states with no legal action are terminal."""
        if not self.dead_ends.size:
            return self
        return self.restrict(None, np.isin(np.arange(self.n_states), self.dead_ends))

    def __copy__(self) -> Self:
        mdp = object.__new__(type(self))
        vars(mdp).update(vars(self))
        return mdp

    def __getstate__(self) -> dict[str, object]:
        """Omit `equations`, whose functions may be lambdas, which cannot be pickled. `__copy__` keeps it."""
        return vars(self) | {"equations": None, "_reward_source": None}

    def __repr__(self) -> str:
        time_scale = f"discount {self.discount:.10g}" if self.timing is None else self.timing.describe(self.discount)
        return f"MDP({self.describe()}, {time_scale})"


def build_model_from_outcomes(
    outcomes: OutcomeList,
    discount: float | None,
    states: Labels,
    actions: Labels,
    initial: object = None,
    minimize: bool = False,
) -> MDP:
    """Validate an outcome list and build its model. See `validate_outcomes` for terminal states and illegal actions."""
    n_states, n_actions = len(states), len(actions)
    require_memory(
        _BYTES_PER_PAIR * n_states * n_actions,
        f"a model of {n_states:,} states and {n_actions:,} actions",
        "number each state's actions from 0, so that states share their action labels",
    )
    states = validate_labels(states, n_states, "states")
    actions = validate_labels(actions, n_actions, "actions")
    minimize = require_flag("minimize", minimize)
    validated = validate_outcomes(outcomes, validate_model_discount(discount), states, actions, minimize)
    mdp = MDP.from_validated(
        validated.dynamics,
        states,
        actions,
        terminal_mask=validated.terminal_mask,
        row_adjustment=validated.row_adjustment,
        minimize=minimize,
        outcomes=validated.outcomes,
    )
    return mdp if initial is None else mdp.with_initial(initial)


def build_model_from_factors(factors: ModelFactors, discount: float | None, initial: object, minimize: bool) -> MDP:
    """Build the model of validated factors. With `minimize`, their rewards are already the negated costs."""
    from grapery.models.equations.dynamics import create_dynamics

    mdp = MDP.from_validated(
        create_dynamics(factors, validate_model_discount(discount)),
        factors.states,
        factors.actions,
        terminal_mask=None if factors.terminal is None else factors.build_terminal_mask(),
        row_adjustment=factors.row_adjustment,
        minimize=require_flag("minimize", minimize),
    )
    mdp.factors = factors
    mdp.has_averaged_rewards = factors.has_random_rewards
    return mdp if initial is None else mdp.with_initial(initial)


@overload
def tabulate_if_equations(model: EquationModel) -> MDP: ...
@overload
def tabulate_if_equations[T](model: T | EquationModel) -> T | MDP: ...
def tabulate_if_equations(model: object) -> object:
    """Return the `MDP` of an `EquationModel`, and any other argument unchanged."""
    if not isinstance(model, EquationModel):
        return model
    factors = model.tabulate()
    if model.has_end_flag:
        mdp = _build_model_with_end_flag(model, factors)
    else:
        mdp = build_model_from_factors(factors, model.discount, model.initial, model.minimize)
    mdp.equations = model
    mdp._reward_source = TabulatedEquations(model, factors)
    mdp.has_averaged_rewards = factors.has_random_rewards
    return mdp


def _build_model_with_end_flag(model: EquationModel, factors: ModelFactors) -> MDP:
    dynamics, states, terminal_mask = remove_end_variable(factors, model.discount)
    mdp = MDP.from_validated(
        dynamics,
        states,
        factors.actions,
        terminal_mask=terminal_mask,
        row_adjustment=factors.row_adjustment,
        minimize=model.minimize,
    )
    return mdp if model.initial is None else mdp.with_initial(model.initial)


def _to_state_indices(mask: Array | None) -> Array:
    return _NO_STATES if mask is None else make_read_only(np.flatnonzero(mask))
