//! The suite on a real GPU. `scripts/check-gpu` runs it, under compute-sanitizer too.

mod suite;

use suite::Rig;

suite::everywhere!([Rig::cuda(0)], #[ignore = "needs a GPU"]);
suite::at_full_size!([Rig::cuda(0)], #[ignore = "needs a GPU"]);
suite::on_cuda!([Rig::cuda(0)], #[ignore = "needs a GPU"]);
suite::tests!([Rig::cuda(0)], [#[ignore = "needs a GPU with 18 GB"]], ctc::large::{more_than_two_billion_elements} margin::random::{margin_of_two_billion_scores} entropy::known::{entropy_of_two_billion_logits});
suite::tests!([Rig::cuda(0)], [#[ignore = "needs a GPU and LOSSHEAD_VECTORS"]], ctc::large::{outside_vectors_agree});
