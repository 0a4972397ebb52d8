"""The guard through which every pass fails closed: what jaxvars knows of JAX's primitives.

Whatever is not listed here is unknown, and so is a listed primitive with a parameter that is not.
No rule is used for it: lazy values are materialized, the partitioner gathers its operands, and the
drift check doubts its result.
"""

from jax.extend import core

from jaxvars._ir.walk import CALLS

#: Over all replicas, these give each the same result.
UNIFYING = frozenset("psum psum_invariant pmin pmax all_gather all_gather_invariant".split())
#: These name an axis but exchange nothing.
SILENT = frozenset("axis_index pvary".split())
#: These may give equal inputs unequal results.
UNPREDICTABLE = frozenset("pure_callback io_callback buffer_callback rng_uniform".split())
ELEMENTWISE = frozenset(
    "abs acos acosh add add_any and asin asinh atan atan2 atanh cbrt ceil clamp complex conj "
    "convert_element_type copy cos cosh digamma div eq erf erf_inv erfc exp exp2 expm1 floor ge gt "
    "imag integer_pow is_finite le lgamma log log1p logistic lt max min mul name ne neg nextafter "
    "not or pow real reduce_precision rem round rsqrt select_n shift_left shift_right_arithmetic "
    "shift_right_logical sign sin sinh sqrt square stop_gradient sub tan tanh xor".split()
)
SCATTERS = frozenset("scatter scatter-add scatter-sub scatter-mul scatter-min scatter-max".split())
REARRANGING = frozenset("broadcast_in_dim dynamic_slice reshape slice squeeze transpose".split())
REDUCTIONS = frozenset("reduce_sum reduce_or reduce_and reduce_max reduce_min".split())
ALONG_AXES = frozenset(
    "argmax argmin bitcast_convert_type concatenate cumlogsumexp cummax cummin cumprod cumsum "
    "dynamic_update_slice pad reduce_prod rev sort tile top_k".split()
)
WINDOWS = frozenset(
    "conv_general_dilated reduce_window_max reduce_window_min reduce_window_sum".split()
)

#: The primitives that JAX publishes, those that its functions produce beside them, and one of ours.
_NAMES = frozenset(
    [p.name for p in vars(core.primitives).values() if isinstance(p, core.Primitive)]
    + [*UNIFYING, *SILENT, *UNPREDICTABLE, *CALLS, *ELEMENTWISE, *SCATTERS]
    + "addupdate broadcast_to check cholesky_update debug_callback debug_print dim_as_value "
    "dot_product_attention_bwd_wrapper dot_product_attention_fwd_wrapper empty empty_ref free_ref "
    "freeze from_edtype geqp3 geqrf iota_2x32_shape layout_constraint lu_pivots_to_permutation "
    "mulhi new_ref optimization_barrier ormqr pbroadcast platform_index ragged_dot_general "
    "random_clone random_gamma_grad random_poisson random_unwrap random_wrap raw_bits "
    "reduce_scatter reshard scaled_dot split stack stage symmetric_product tile to_edtype "
    "unstack zeros_like jaxvars_postponed".split()
)

# fmt: off
_PARAMETERS_BY_GROUP: list[tuple[frozenset[str] | set[str], str]] = [
    (UNIFYING,      "axes axis_name axis_index_groups axis_size all_gather_dimension tiled"),
    (CALLS,         "jaxpr call_jaxpr call name inline keep_unused donated_invars ctx_mesh "
                    "in_shardings out_shardings in_layouts out_layouts compiler_options_kvs "
                    "prevent_cse differentiated policy num_consts symbolic_zeros jvp_jaxpr_fun "
                    "fwd_jaxpr_thunk bwd out_trees rule in_tree out_tree attributes version "
                    "mesh in_specs out_specs check_vma newly_manual_axes callee transpose_thunk "
                    "num_callee_consts num_res fwd_jaxpr fun_jaxpr_thunk partition sharding_rule "
                    "propagate_user_sharding infer_sharding_from_operands decode_shardings "
                    "static_args"),
    ({"cond"},      "branches branches_platforms"),
    ({"scan"},      "jaxpr length reverse unroll num_consts num_carry ft_in ft_out"),
    ({"while"},     "cond_jaxpr cond_nconsts body_jaxpr body_nconsts"),
    ({"custom_linear_solve"}, "jaxprs const_lengths"),
    (ELEMENTWISE,   "accuracy new_dtype weak_type out_dtype sharding y rounding_method "
                    "exponent_bits mantissa_bits input_dtype name"),
    ({"dot_general"}, "dimension_numbers precision preferred_element_type out_sharding"),
    ({"split", "stack", "unstack"}, "sizes axis"),
    ({"iota", "random_bits"}, "dtype shape dimension sharding bit_width num_streams"),
    (ALONG_AXES,    "axes index_dtype axis reverse dimension is_stable num_keys k dimensions "
                    "padding_config reps new_dtype"),
    (WINDOWS,       "window_dimensions window_strides padding base_dilation window_dilation "
                    "lhs_dilation rhs_dilation dimension_numbers feature_group_count "
                    "batch_group_count precision preferred_element_type"),
    ({"pvary"},     "axes"),
    (REDUCTIONS,    "axes out_sharding"),
    (SCATTERS,      "dimension_numbers mode indices_are_sorted unique_indices update_jaxpr "
                    "update_consts out_sharding"),
    ({"gather"},    "dimension_numbers mode indices_are_sorted unique_indices slice_sizes "
                    "fill_value out_sharding"),
    (REARRANGING,   "shape broadcast_dimensions sharding slice_sizes new_sizes dimensions "
                    "start_indices limit_indices strides permutation"),
]
# fmt: on
#: For each primitive that some pass has a rule for: the parameters that the rules allow for.
_PARAMETERS = {
    name: frozenset(keys.split()) for names, keys in _PARAMETERS_BY_GROUP for name in names
}


def is_known(eqn: core.JaxprEqn) -> bool:
    """Whether the primitive is listed, and each parameter is either listed or left at None."""
    name = eqn.primitive.name
    if name not in _PARAMETERS:
        return name in _NAMES
    return all(key in _PARAMETERS[name] or value is None for key, value in eqn.params.items())
