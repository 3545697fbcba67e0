//! The tests that every device passes. Each takes a [`Rig`]; the macros turn them into `#[test]`s.

// Each test binary uses a part of the suite.
#![allow(dead_code, unused_macros, unused_imports)]

mod case;
pub mod cuda;
pub mod errors;
pub mod known;
pub mod large;
pub mod random;
mod reference;
mod rig;
pub mod special;

pub use case::{Case, Order, Storage, assert_close, assert_matches};
pub use rig::{Buffer, Loaded, Outputs, Rig};

macro_rules! tests {
    ($rigs:expr, $attributes:tt, $($module:ident::{$($name:ident),* $(,)?})*) => {
        $($(suite::tests!(@one $rigs, $attributes, $module, $name);)*)*
    };
    (@one $rigs:expr, [$(#[$attribute:meta])*], $module:ident, $name:ident) => {
        #[test]
        $(#[$attribute])*
        fn $name() {
            $rigs.into_iter().for_each(|rig| suite::$module::$name(&rig));
        }
    };
}

/// Tests that are quick even on the emulator.
macro_rules! everywhere {
    ($rigs:expr $(, #[$attribute:meta])*) => {
        suite::tests!($rigs, [$(#[$attribute])*],
            known::{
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
            random::{
                small_problems_match_the_reference,
                every_width_of_row_matches_the_reference,
                every_length_of_target_matches_the_reference,
                forward_backward_fused_and_easy_calls_give_the_same_bits,
            }
            special::{
                empty_dimensions_give_zeros,
                masks_outside_the_target_change_nothing,
                masks_inside_the_target_give_no_nan,
                nan_and_infinity_poison_one_sample,
                a_loss_from_logits_is_never_negative,
                a_common_offset_costs_no_precision,
                upstream_is_applied_before_rounding,
            }
            errors::{
                bad_labels_and_lengths_are_named,
                mismatched_views_are_named,
                sizes_past_the_limits_are_refused,
                a_workspace_limit_is_kept_or_refused,
                a_plan_describes_itself,
            }
        );
    };
}

/// Tests for real processors only.
macro_rules! at_full_size {
    ($rigs:expr $(, #[$attribute:meta])*) => {
        suite::tests!($rigs, [$(#[$attribute])*],
            large::{
                four_thousand_frames_are_exact,
                five_thousand_labels_on_twenty_thousand_frames_are_exact,
                runs_repeat_bit_for_bit_from_many_threads,
            }
        );
    };
}

macro_rules! on_cuda {
    ($rigs:expr $(, #[$attribute:meta])*) => {
        suite::tests!($rigs, [$(#[$attribute])*],
            cuda::{
                a_bad_sample_on_the_device_spares_the_others,
                a_graph_replays_with_new_lengths,
                host_labels_are_refused_under_capture,
                cudarc_buffers_work_and_host_inputs_do_not,
                a_workspace_too_large_for_the_gpu_is_an_error,
            }
        );
    };
}

pub(crate) use {at_full_size, everywhere, on_cuda, tests};
