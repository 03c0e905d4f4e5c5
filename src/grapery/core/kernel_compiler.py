"""Numba's compiler pipeline, without the work that kernels do not need. See benchmarks/first_run.py.

- Type inference resolves each operator once for each tuple of operand types.
- A variable that is assigned once is an LLVM value. Numba would keep it on the stack and copy it whole at each use,
  and a named tuple of arrays has up to hundreds of fields.
- A helper is translated once for each signature and inlined by LLVM. Numba's `inline="always"` translates it at each
  call, and several passes take quadratic time in the size of the result.
"""

import operator
from collections import defaultdict
from collections.abc import Callable
from functools import cache, cached_property
from typing import Any

from llvmlite.ir import IRBuilder, Value
from numba.core import analysis, compiler, ir, ir_utils, typed_passes, types
from numba.core.base import BaseContext
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler_machinery import PassManager, register_pass
from numba.core.lowering import Lower
from numba.core.registry import CPUDispatcher, cpu_target
from numba.core.targetconfig import ConfigStack
from numba.core.typing import Signature
from numba.core.typing.templates import AbstractTemplate
from numba.extending import lower_builtin

type ArgumentTypes = tuple[types.Type, ...]

_OPERATORS = {getattr(operator, name) for name in operator.__all__}


@cache
def _resolve_operator(function_type: types.Function, operand_types: ArgumentTypes) -> Signature | None:
    return cpu_target.typing_context.resolve_function_type(function_type, operand_types, {})


class _CachingTypingContext:
    """Numba's typing context, with a cache for operators.

    Other calls must be resolved every time, since that selects the implementation for the caller's `fastmath` flags.
    """

    resolve_setitem = staticmethod(cache(cpu_target.typing_context.resolve_setitem))

    def __getattr__(self, name: str) -> object:
        return getattr(cpu_target.typing_context, name)

    def resolve_function_type(self, function_type: Any, arguments: ArgumentTypes, keywords: object) -> Signature | None:
        if isinstance(function_type, types.Function) and function_type.typing_key in _OPERATORS:
            return _resolve_operator(function_type, tuple(arguments))
        return cpu_target.typing_context.resolve_function_type(function_type, arguments, keywords)


@register_pass(mutates_CFG=True, analysis_only=False)
class _TypeInferencePass(typed_passes.NopythonTypeInference):
    _name = "grapery_type_inference"

    def run_pass(self, state: Any) -> bool:
        state.typingctx = _CachingTypingContext()
        try:
            return super().run_pass(state)
        finally:
            state.typingctx = cpu_target.typing_context


@register_pass(mutates_CFG=True, analysis_only=False)
class _BlockOrderPass(typed_passes.IRLegalization):
    """Number the blocks in topological order. This replaces the pass that inserts `del` for reference counting."""

    _name = "grapery_block_order"

    def run_pass(self, state: Any) -> bool:
        state.func_ir.blocks = ir_utils.rename_labels(state.func_ir.blocks)
        return True


def _find_single_assignments(blocks: dict[int, ir.Block]) -> set[str]:
    """Return the variables with one assignment that precedes every use, on every path and in the order of labels."""
    labels_by_variable = defaultdict(list)
    for label, block in blocks.items():
        for assignment in block.find_insts(ir.Assign):
            labels_by_variable[assignment.target.name].append(label)
    definitions = {name: labels[0] for name, labels in labels_by_variable.items() if len(labels) == 1}
    dominators = analysis.compute_cfg_from_blocks(blocks).dominators()
    for label, live_in_names in analysis.compute_use_defs(blocks).usemap.items():
        for name in live_in_names & definitions.keys():
            if definitions[name] >= label or definitions[name] not in dominators[label]:
                del definitions[name]
    return set(definitions)


class _SingleAssignmentLowering(Lower):
    def init(self) -> None:
        super().init()
        self._singly_assigned_vars = _find_single_assignments(self.func_ir.blocks)  # Numba's are local to one block


@register_pass(mutates_CFG=True, analysis_only=False)
class _LoweringPass(typed_passes.NativeLowering):
    _name = "grapery_lowering"
    lowering_class = _SingleAssignmentLowering


class KernelCompiler(compiler.CompilerBase):
    """The `pipeline_class` for functions without reference counting."""

    def define_pipelines(self) -> list[PassManager]:
        replacements = {
            typed_passes.NopythonTypeInference: _TypeInferencePass,
            typed_passes.IRLegalization: _BlockOrderPass,
            typed_passes.NativeLowering: _LoweringPass,
        }
        # The rewrites are of array expressions, which allocate. Annotations serve only `inspect_types`.
        omitted = typed_passes.NopythonRewrites, typed_passes.AnnotateTypes
        pipeline = PassManager("kernel")
        for step, description in compiler.DefaultPassBuilder.define_nopython_pipeline(self.state).passes:
            if step not in omitted:
                pipeline.add_pass(replacements.get(step, step), description)
        pipeline.finalize()
        return [pipeline]


class _InlineLibrary(JITCodeLibrary):
    """LLVM IR that is only linked into callers, so it needs neither module passes nor machine code."""

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


@cache
def _compile_for_inlining(
    function: Callable[..., object], argument_types: ArgumentTypes, fastmath: frozenset[str]
) -> compiler.CompileResult:
    flags: Any = compiler.Flags()  # its attributes are descriptors
    flags.fastmath = set(fastmath)
    flags.error_model = "numpy"
    flags.nrt = False
    flags.forceinline = flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
    context = cpu_target.target_context
    library = _InlineLibrary(context.codegen(), function.__name__)
    return compiler.compile_extra(
        cpu_target.typing_context, context, function, argument_types, None, flags, {}, library, KernelCompiler
    )


class InlineDispatcher(CPUDispatcher):
    """A compiled function that is inlined into the kernels that call it, with their `fastmath` flags."""

    @cached_property
    def _numba_type_(self) -> types.Function:  # type: ignore[override]
        def compile_for_caller(argument_types: ArgumentTypes) -> Any:
            return _compile_for_inlining(self.py_func, argument_types, frozenset(ConfigStack().top().fastmath.flags))

        def infer_signature(_: AbstractTemplate, arguments: ArgumentTypes, keywords: dict[str, Any]) -> Signature:
            parameters, argument_types = self.fold_argument_types(arguments, keywords)
            return compile_for_caller(argument_types).signature.replace(pysig=parameters)

        @lower_builtin(self, types.VarArg(types.Any))
        def emit_call(context: BaseContext, builder: IRBuilder, signature: Signature, operands: list[Value]) -> Value:
            result = compile_for_caller(signature.args)
            context.add_linking_libs([result.library])
            return context.call_internal(builder, result.fndesc, signature, operands)

        members = {"key": self, "generic": infer_signature, "prefer_literal": False}
        return types.Function(type(self.py_func.__name__, (AbstractTemplate,), members))
