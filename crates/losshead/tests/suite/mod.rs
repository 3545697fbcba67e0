//! The tests that every device passes. Each takes a [`Rig`]; the macros turn them into `#[test]`s.

// Each test binary uses a part of the suite.
#![allow(dead_code, unused_macros, unused_imports)]

pub mod align;
mod allocations;
mod buffer;
mod checks;
pub mod ctc;
pub mod entropy;
pub mod head;
pub mod margin;
pub mod matmul;
pub mod moves;
mod rig;
pub mod stress;
pub mod tune;

pub use allocations::allocations_in;
pub use buffer::{Buffer, Order};
pub use checks::*;
pub use rig::{Rig, capture};

macro_rules! tests {
    ($rigs:expr, $attributes:tt, $($operation:ident::$module:ident::{$($name:ident),* $(,)?})*) => {
        $($(suite::tests!(@one $rigs, $attributes, $operation, $module, $name);)*)*
    };
    (@one $rigs:expr, [$(#[$attribute:meta])*], $operation:ident, $module:ident, $name:ident) => {
        #[test]
        $(#[$attribute])*
        fn $name() {
            $rigs.into_iter().for_each(|rig| suite::$operation::$module::$name(&rig));
        }
    };
}

/// Tests that are quick even on the emulator.
macro_rules! everywhere {
    ($rigs:expr $(, #[$attribute:meta])*) => {
        suite::tests!($rigs, [$(#[$attribute])*],
            ctc::known::{
                an_empty_target_is_all_blanks,
                repeated_labels_need_a_blank_between_them,
                zero_infinity_silences_only_the_sample_without_a_path,
                a_target_longer_than_its_input_has_no_path,
                padded_frames_get_exact_zeros,
                labels_are_not_limited_to_255,
                the_blank_can_be_any_class,
                a_class_at_minus_infinity_is_harmless,
                twenty_thousand_frames_keep_their_gradient,
                each_input_kind_has_its_own_gradient,
                half_precision_losses_come_back_in_f32,
            }
            ctc::random::{
                small_problems_match_the_reference,
                every_width_of_row_matches_the_reference,
                every_length_of_target_matches_the_reference,
                wide_batches_of_long_targets_match_the_reference,
                forward_backward_fused_and_easy_calls_give_the_same_bits,
            }
            ctc::special::{
                empty_dimensions_give_zeros,
                masks_outside_the_target_change_nothing,
                masks_inside_the_target_give_no_nan,
                nan_and_infinity_poison_one_sample,
                a_loss_from_logits_is_never_negative,
                a_common_offset_costs_no_precision,
                a_very_unlikely_target_keeps_its_gradient,
                upstream_is_applied_before_rounding,
            }
            ctc::errors::{
                bad_labels_and_lengths_are_named,
                mismatched_views_are_named,
                sizes_past_the_limits_are_refused,
                a_workspace_limit_is_kept_or_refused,
                a_plan_describes_itself,
            }
            align::paths::{
                align_finds_the_references_path_even_among_ties,
                align_is_the_same_with_few_checkpoints,
                align_lets_a_wildcard_absorb_what_is_not_transcribed,
                align_names_a_target_that_is_too_long_or_skips_it,
                align_shows_masks_and_poison_in_the_scores,
                align_keeps_the_rest_of_a_path_that_must_cross_a_mask,
            }
            margin::known::{
                margin_ignores_entries_after_the_first_minus_one,
                margin_takes_one_unbatched_row,
                margin_of_an_empty_batch_is_zero,
                margin_counts_a_repeated_label_each_time,
                margin_is_zero_with_no_labels_or_all_of_them,
                margin_has_no_gradient_at_the_hinge,
                margin_masks_work,
                margin_poison_spoils_one_row,
                margin_names_the_first_bad_label,
                margin_names_bad_arguments,
            }
            margin::random::{
                margin_of_small_problems_matches_the_reference,
                margin_at_every_width_of_row_matches_the_reference,
                margin_with_any_number_of_labels_matches_the_reference,
                margin_keeps_its_precision_at_an_offset_and_near_zero,
                margin_applies_upstream_before_rounding,
                margin_of_many_rows_matches_the_reference,
                margin_gives_the_same_bits_from_every_call,
            }
            entropy::known::{
                entropy_smooths_and_weighs_as_pytorch_does,
                entropy_with_every_row_ignored_has_a_nan_mean_and_no_gradient,
                entropy_can_ignore_a_class,
                entropy_masks_and_offsets_cost_no_precision,
                entropy_poison_spoils_one_row,
                entropy_names_the_first_bad_label_and_bad_options,
            }
            entropy::random::{
                entropy_of_small_problems_matches_the_reference,
                entropy_at_every_width_of_row_matches_the_reference,
                entropy_of_many_rows_has_the_right_mean,
                entropy_applies_upstream_before_rounding,
            }
            moves::scale::{a_gradient_is_scaled_in_place_or_rounded_once}
            head::known::{
                head_sums_the_weight_gradient_in_f32,
                head_keeps_small_and_large_terms_in_f16,
                head_lets_no_other_upstream_gradient_swamp_a_row,
                head_gives_no_gradient_to_a_class_that_its_weight_masks,
                head_keeps_to_a_limit_that_has_no_room_for_padding,
                head_with_every_row_ignored_has_a_nan_mean_and_no_gradient,
                head_names_a_bad_sample_by_its_place_in_the_batch,
                head_names_tensors_that_do_not_fit,
            }
            head::random::{
                head_of_cross_entropy_matches_the_reference,
                head_of_ctc_matches_the_reference,
                head_with_long_rows_or_targets_matches_the_reference,
                head_with_a_large_odd_weight_matches_the_reference,
            }
            matmul::known::{
                matmul_of_f32_is_not_tf32,
                matmul_takes_each_operand_misaligned,
                matmul_applies_each_scale_once,
                matmul_keeps_a_split_sum_in_f32,
                matmul_rounds_once,
                matmul_with_no_terms_is_its_epilogue,
                matmul_has_the_tanh_form_of_gelu,
                matmul_passes_a_nan_on,
            }
            matmul::random::{
                matmul_of_every_type_and_epilogue_matches_the_reference,
                matmul_with_every_pair_of_scales_matches_the_reference,
                matmul_of_random_problems_matches_the_reference,
                matmul_copies_long_rows_at_every_alignment,
                matmul_runs_within_the_workspace_that_a_refusal_names,
                matmul_repeats_bit_for_bit_from_many_threads,
            }
            matmul::errors::{
                matmul_names_types_that_do_not_go_together,
                matmul_names_views_that_do_not_fit,
            }
            stress::abuse::{
                a_spoiled_call_is_refused_and_the_next_is_right,
                sixteen_threads_on_shared_plans_give_the_bits_of_a_lone_run,
            }
            matmul::quantize::{
                quantize_gives_the_bits_of_its_definition,
                quantize_keeps_zeros_and_shows_poison_in_the_scale,
            }
        );
    };
}

/// Tests for real processors only.
macro_rules! at_full_size {
    ($rigs:expr $(, #[$attribute:meta])*) => {
        suite::tests!($rigs, [$(#[$attribute])*],
            ctc::large::{
                four_thousand_frames_are_exact,
                five_thousand_labels_on_twenty_thousand_frames_are_exact,
                runs_repeat_bit_for_bit_from_many_threads,
            }
            align::paths::{align_of_thousands_of_frames_is_exact, align_finds_an_hours_planted_path_among_thousands_of_labels}
            head::random::{head_of_thousands_of_rows_matches_the_reference_and_repeats}
            margin::random::{margin_of_thousands_of_labels_is_exact_and_repeats}
            matmul::random::{
                matmul_of_a_thousand_rows_matches_the_reference,
                matmul_of_thousands_of_odd_columns_matches_the_reference,
            }
        );
    };
}

macro_rules! on_cuda {
    ($rigs:expr $(, #[$attribute:meta])*) => {
        suite::tests!($rigs, [$(#[$attribute])*],
            ctc::cuda::{
                a_bad_sample_on_the_device_spares_the_others,
                a_bad_sample_among_concatenated_targets_spares_the_others,
                a_graph_replays_with_new_lengths,
                host_labels_are_refused_under_capture,
                cudarc_buffers_work_and_host_inputs_do_not,
                a_workspace_too_large_for_the_gpu_is_an_error,
            }
            ctc::cudnn::{
                cudnn_gives_what_our_kernels_do,
                cudnn_has_a_result_for_every_degenerate_batch,
                cudnn_treats_masks_and_poison_as_our_kernels_do,
                cudnn_takes_long_targets_only_without_determinism,
                cudnn_names_what_it_cannot_do,
            }
            tune::races::{
                tuning_ctc_checks_every_variant_and_never_picks_cudnn_unasked,
                tuning_entropy_checks_every_variant,
                tuning_margin_checks_every_variant,
                tuning_matmul_checks_every_algorithm,
                tuning_waits_until_a_capture_has_ended,
            }
            margin::known::{margin_spares_the_other_rows_of_a_bad_one_in_a_graph}
            margin::random::{margin_keeps_to_a_workspace_limit_with_the_same_bits}
            matmul::cuda::{
                matmul_of_usual_layers_is_one_call_of_the_library,
                matmul_runs_each_listed_algorithm,
                matmul_replays_in_a_graph,
                matmul_allocates_nothing_once_it_is_planned,
                matmul_names_the_rules_of_the_library,
            }
        );
    };
}

pub(crate) use {at_full_size, everywhere, on_cuda, tests};
