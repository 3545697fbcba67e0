//! Races whose outcome the emulator's clock and its planted faults decide.

use crate::gpu;
use crate::suite::ctc::cudnn::{assert_near, with_host_labels};
use crate::suite::tune::races::tuned;
use crate::suite::{Rig, ctc, matmul};
use losshead::multilabel_margin::Problem;
use losshead::tune::{self, Standing};
use losshead::{Backend, DType, Error, Precision, Reduction};

#[test]
fn a_wrong_or_failing_algorithm_is_dropped_and_the_winner_serves_its_bucket() {
    let (rig, case) = (gpu(0), |m| matmul::Case::linear(DType::F16, [m, 16, 1232]));
    let race =
        tune::race(*case(20).load(&rig).plan(&rig).unwrap().problem(), rig.preference, &rig.stream, |_, _| {}).unwrap();
    let outcomes: Vec<_> = race.entries.iter().map(|entry| format!("{} {:?}", entry.name, entry.standing)).collect();
    let expected =
        ["default Running", "id0 Running", "id1 Dropped(\"it is 1.0e0 from", "id2 Dropped(\"cublasLtMatmul failed"];
    assert!(
        outcomes.len() == 4 && outcomes.iter().zip(expected).all(|(found, start)| found.starts_with(start)),
        "{outcomes:?}"
    );
    assert!(race.winner == 1 && race.is_saved);
    let takes_winner = |rig: &Rig, m| matmul::assert_matches(rig, &case(m)).sku().variant.ends_with("id0");
    assert_eq!([16, 17, 20, 21].map(|m| takes_winner(&tuned(&rig), m)), [false, true, true, false]);
    assert!(!takes_winner(&rig, 20) && !takes_winner(&tuned(&gpu(1)), 20));
}

#[test]
fn a_plan_that_cudnn_won_still_takes_every_run() {
    let rig = gpu(0);
    let rig = Rig { preference: rig.preference.with_precision(Precision::Reduced).with_tuning(true), ..rig };
    let case = ctc::Case::random(0, [70, 2, 11], 40);
    let plan = tune::plan(*rig.plan(&case).problem(), rig.preference, &rig.stream).unwrap();
    assert_eq!((plan.sku().backend, &*plan.sku().variant), (Backend::Cudnn, "deterministic"));
    assert_eq!(rig.plan(&case).sku(), plan.sku());
    ctc::assert_matches(&rig, &case);
    let case = with_host_labels(case);
    assert_near(&case, &rig.run(&case));
    let native = Rig { preference: rig.preference.with_backend(Backend::Native), ..rig };
    assert_eq!(tune::plan(*plan.problem(), native.preference, &native.stream).unwrap().sku().backend, Backend::Native);
    assert!(!matches!(
        tune::race(*plan.problem(), native.preference, &native.stream, |_, _| {})
            .unwrap()
            .entries
            .last()
            .unwrap()
            .standing,
        Standing::Running
    ));
}

/// Random labels would repeat and leave no path, and then cuDNN's zeros would equal ours exactly.
#[test]
fn targets_as_long_as_their_inputs_still_race_with_a_path() {
    let (rig, case) = (gpu(0), ctc::Case::random(0, [30, 2, 3], 30));
    let race = tune::race(*rig.plan(&case).problem(), rig.preference, &rig.stream, |_, _| {}).unwrap();
    assert!(race.entries.last().unwrap().error.is_some_and(|error| error > 0.0 && error < 1e-4), "{race:#?}");
}

#[test]
fn a_problem_too_large_to_race_gets_its_default_plan() {
    let (rig, side) = (gpu(0), 1_000_000);
    let problem = Problem { dtype: DType::F32, rows: side, classes: side, width: 9, reduction: Reduction::Sum };
    assert!(matches!(tune::race(problem, rig.preference, &rig.stream, |_, _| {}), Err(Error::OutOfMemory { .. })));
    assert_eq!(tune::plan(problem, rig.preference, &rig.stream).unwrap().problem(), &problem);
}
