//! Races whose checks hold whoever wins.

use crate::suite::{Order, Rig, assert_refused, capture, ctc, entropy, margin, matmul};
use losshead::DType::{Bf16, F8E4M3, F32, F64};
use losshead::matmul::Scaling;
use losshead::tune::{self, Race, Standing};
use losshead::{Backend, Stream, cross_entropy};

pub fn tuned(rig: &Rig) -> Rig {
    Rig { preference: rig.preference.with_tuning(true), ..rig.sibling() }
}

/// Every candidate of ours, or of cuBLASLt's, ran and agreed with the default.
#[track_caller]
fn assert_clean(race: &Race) {
    assert_clean_with(race, 2);
}

#[track_caller]
fn assert_clean_with(race: &Race, least: usize) {
    let ours = race.entries.iter().filter(|entry| !entry.name.starts_with("cudnn"));
    assert!(ours.clone().count() >= least && race.entries[race.winner].standing == Standing::Running, "{race:#?}");
    assert!(
        ours.clone().all(|entry| entry.standing == Standing::Running && entry.microseconds > Some(0.0)),
        "{race:#?}"
    );
}

pub fn tuning_ctc_checks_every_variant_and_never_picks_cudnn_unasked(rig: &Rig) {
    for (dtype, shape, labels, concatenated) in
        [(F32, [170, 2, 40], 140, false), (Bf16, [20, 3, 9], 5, true), (F64, [90, 1, 200], 70, false)]
    {
        let mut case = ctc::Case::random(0, shape, labels).with_dtype(dtype);
        case.storage.concatenated = concatenated;
        let (default, mut steps) = (rig.plan(&case), Vec::new());
        let race =
            tune::race(*default.problem(), rig.preference, &rig.stream, |done, all| steps.push((done, all))).unwrap();
        assert_clean(&race);
        assert_eq!(steps, (0..=race.entries.len()).map(|done| (done, race.entries.len())).collect::<Vec<_>>());
        let cudnn: Vec<_> = race.entries.iter().filter(|entry| entry.name.starts_with("cudnn")).collect();
        assert!(cudnn.len() == 2 && cudnn.iter().all(|entry| entry.standing != Standing::Running), "{cudnn:#?}");
        if dtype == F32 {
            assert!(
                cudnn.iter().all(|it| matches!(it.standing, Standing::RuledOut(_)) && it.microseconds.is_some()),
                "{cudnn:#?}"
            );
        }

        let winner = tuned(rig).plan(&case).sku();
        assert_eq!((Some(&winner), winner.backend), (race.entries[race.winner].sku.as_ref(), Backend::Native));
        assert_eq!(rig.plan(&case).sku(), default.sku(), "without tuning the rule still chooses");
        ctc::assert_matches(&tuned(rig), &case);
    }
}

pub fn tuning_entropy_checks_every_variant(rig: &Rig) {
    let case = entropy::Case { dtype: Bf16, ..entropy::Case::random(0, [1, 2, 20001]) };
    let problem = cross_entropy::Problem { dtype: Bf16, rows: [1, 2], classes: 20001, options: case.options };
    assert_clean(&tune::race(problem, rig.preference, &rig.stream, |_, _| {}).unwrap());
    entropy::assert_matches(&tuned(rig), &case);
}

pub fn tuning_margin_checks_every_variant(rig: &Rig) {
    let case = margin::Case::random(0, [300, 1100], 9);
    let race = tune::race(*case.load(rig).unwrap().plan.problem(), rig.preference, &rig.stream, |_, _| {}).unwrap();
    assert_clean(&race);
    assert_eq!(Some(case.load(&tuned(rig)).unwrap().plan.sku()), race.entries[race.winner].sku);
    margin::assert_matches(&tuned(rig), &case);
}

pub fn tuning_matmul_checks_every_algorithm(rig: &Rig) {
    let mut gapped = matmul::Case { in_place: true, ..matmul::Case::linear(F32, [9, 40, 700]) };
    gapped.d.order = Order::Gapped;
    let fp8 = matmul::Case::linear(F8E4M3, [16, 64, 512]).with_scales([Scaling::Row; 2]);
    // cuBLASLt may have only one algorithm for row scales, as it does on an H100.
    let for_fp8 = fp8.load(rig).plan(rig).unwrap().algorithms().unwrap().len().min(2);
    for (case, least) in [(matmul::Case::linear(Bf16, [4, 96, 2048]).with_bias(), 2), (fp8, for_fp8), (gapped, 2)] {
        let race =
            tune::race(*case.load(rig).plan(rig).unwrap().problem(), rig.preference, &rig.stream, |_, _| {}).unwrap();
        assert_clean_with(&race, least);
        assert_eq!(Some(matmul::assert_matches(&tuned(rig), &case).sku()), race.entries[race.winner].sku);
    }
}

/// Whether the file names a problem with this in its key.
pub fn is_stored(part: &str) -> bool {
    std::fs::read_to_string(tune::file().unwrap()).is_ok_and(|text| text.contains(part))
}

pub fn tuning_waits_until_a_capture_has_ended(rig: &Rig) {
    // No earlier process has stored this limit.
    let limit = std::time::UNIX_EPOCH.elapsed().unwrap().as_micros() as usize;
    let (rig, key) = (tuned(rig), format!("within {limit} bytes"));
    let mut loaded =
        matmul::Case { workspace_limit: Some(limit), ..matmul::Case::linear(Bf16, [8, 32, 64]) }.load(&rig);
    let problem = *loaded.plan(&rig).unwrap().problem();
    capture(&rig, || {
        assert_refused(
            tune::race(problem, rig.preference, &rig.stream, |_, _| {}),
            "`stream`: got one that is being captured",
        );
        loaded.easy(&rig).unwrap();
    });
    assert!(!is_stored(&key));
    loaded.easy(&rig).unwrap();
    assert!(is_stored(&key));
    assert_refused(tune::race(problem, rig.preference, &Stream::cpu(), |_, _| {}), "`stream`: got a stream on cpu");
}
