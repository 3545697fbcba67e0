//! The suite on the CPU, with each instruction set that it has.

mod suite;

use losshead::DType::{Bf16, F32, F64};
use losshead::cpu::InstructionSet;
use suite::{Rig, ctc::Case};

suite::everywhere!(InstructionSet::available().map(Rig::cpu));
suite::at_full_size!(InstructionSet::available().map(Rig::cpu));
suite::tests!([Rig::cpu(InstructionSet::fastest())], [#[ignore = "needs 9 GB"]], ctc::large::{more_than_two_billion_elements} entropy::known::{entropy_of_two_billion_logits});
suite::tests!(InstructionSet::available().map(Rig::cpu), [#[ignore = "needs LOSSHEAD_VECTORS"]], ctc::large::{outside_vectors_agree});

#[test]
fn a_workspace_limit_costs_threads_and_not_bits() {
    rayon::ThreadPoolBuilder::new().num_threads(4).build().unwrap().install(|| {
        let (case, mut rig) = (Case::random(0, [300, 8, 40], 60), Rig::cpu(InstructionSet::fastest()));
        let (free, expected) = (rig.plan(&case).workspace_size(), rig.run(&case));
        rig.preference = rig.preference.with_workspace_limit(free / 3);
        assert!(rig.plan(&case).workspace_size() <= free / 3);
        assert_eq!(rig.run(&case), expected);
    });
}

#[test]
fn a_product_has_the_same_bits_with_any_number_of_threads() {
    for (dtype, sizes) in [F32, F64, Bf16]
        .into_iter()
        .flat_map(|it| [[1, 3000, 900], [20, 700, 1500], [900, 2, 3000], [600, 530, 1100]].map(|sizes| (it, sizes)))
    {
        let results = [1, 3, 8].map(|threads| {
            let (pool, rig) = (
                rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap(),
                Rig::cpu(InstructionSet::fastest()),
            );
            pool.install(|| suite::matmul::Case::linear(dtype, sizes).with_bias().load(&rig).result(&rig))
        });
        assert!(results[0] == results[1] && results[0] == results[2], "{dtype} {sizes:?}");
    }
}
