//! The suite on the CPU, with each instruction set that it has.

mod suite;

use losshead::cpu::InstructionSet;
use suite::{Rig, ctc::Case};

suite::everywhere!(InstructionSet::available().map(Rig::cpu));
suite::at_full_size!(InstructionSet::available().map(Rig::cpu));
suite::tests!([Rig::cpu(InstructionSet::fastest())], [#[ignore = "needs 9 GB"]], ctc::large::{more_than_two_billion_elements});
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
