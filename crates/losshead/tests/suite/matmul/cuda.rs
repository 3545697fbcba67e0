//! What only a GPU's products have: algorithms, graphs and cuBLASLt's rules.

use super::reference::compare;
use super::{Buffer, Case, Rig, Term, allocations_in, assert_matches, assert_refused, capture};
use losshead::DType::{Bf16, F8E4M3, F8E5M2, F16, F32};
use losshead::matmul::Activation;
use losshead::matmul::Scaling::{Blocks1x128, Blocks128x128, Row, Tensor};
use losshead::{Backend, Precision};

/// A plan falls back on slower routes in silence, so this is what notices.
pub fn matmul_of_usual_layers_is_one_call_of_the_library(rig: &Rig) {
    let layer = |dtype| Case::linear(dtype, [128, 256, 512]).with_bias();
    let mut blocks = layer(F8E4M3).with_scales([Blocks1x128, Blocks128x128]);
    blocks.scales =
        blocks.scales.map(|scale| scale.map(|(scaling, term)| (scaling, Term { transposed: true, ..term })));
    let cases = [
        Case { activation: Activation::Relu, ..layer(F32) },
        Case { activation: Activation::GeluTanh, c: Some(Term::dense(Bf16)), ..layer(Bf16) },
        Case { sizes: [3, 32, 64, 64], bias: Some(Term::dense(F16)), ..layer(F16) },
        Case { d: Term::dense(F32), bias: None, ..layer(Bf16) },
        Case { d: Term::dense(F8E4M3), d_scale: Some(2.0), amax: true, ..layer(F8E4M3).with_scales([Tensor; 2]) },
        Case { precision: Precision::Reduced, ..layer(F32) },
        Case { precision: Precision::Reduced, ..layer(F8E4M3) },
        layer(F8E4M3).with_scales([Row; 2]),
        blocks,
    ];
    let outline = |case: &Case| {
        let plan = assert_matches(rig, case);
        assert_eq!((plan.sku().backend, plan.precision_guarantee().precision), (Backend::CublasLt, case.precision));
        plan.sku().variant
    };
    let variants = cases.each_ref().map(outline);
    assert!(variants.iter().all(|variant| variant.starts_with("calls-1.copies-0.fused")), "{variants:#?}");
}

pub fn matmul_runs_each_listed_algorithm(rig: &Rig) {
    for case in [Case::linear(Bf16, [16, 64, 4096]), Case::linear(F8E4M3, [48, 131, 256])] {
        let plan = case.with_bias().load(rig).plan(rig).unwrap();
        let names = plan.algorithms().unwrap();
        assert!(names.len() > 1 && plan.sku().variant.ends_with(&names[0]), "{}: {names:?}", plan.sku());
        for (index, name) in names.iter().enumerate() {
            let (pinned, mut loaded) = (plan.with_algorithm(name).unwrap(), case.with_bias().load(rig));
            assert!(pinned.sku().variant.ends_with(name) && !names[..index].contains(name), "{names:?}");
            loaded.run(&pinned, rig).unwrap();
            assert_eq!(compare(&loaded, &pinned), Ok(()), "{name}");
        }
    }
}

/// The graph must keep its own bias and scales, though the plan runs with others before it is launched.
pub fn matmul_replays_in_a_graph(rig: &Rig) {
    for (easy, n) in [(false, 48), (false, 45), (true, 64), (true, 61)] {
        let case = Case::linear(F8E4M3, [20, n, 96]).with_bias().with_scales([Tensor; 2]);
        let (mut captured, mut other) = (case.load(rig), Case { seed: 1, ..case }.load(rig));
        let plan = other.plan(rig).unwrap();
        let mut workspace = Buffer::workspace(rig.cudarc.as_ref(), plan.workspace_size());
        let graph = capture(rig, || {
            if easy { captured.easy(rig) } else { captured.run_in(&plan, &mut workspace, &rig.stream) }.unwrap();
        });
        assert!(captured.d.written()[0].is_nan(), "capturing must not run anything");
        if easy { other.easy(rig) } else { other.run(&plan, rig) }.unwrap();
        graph.launch().unwrap();
        assert_eq!([compare(&captured, &plan), compare(&other, &plan)], [Ok(()), Ok(())]);
    }
}

/// Planning allocates, so this also shows that the easy call keeps its plans.
pub fn matmul_allocates_nothing_once_it_is_planned(rig: &Rig) {
    let mut layers = [(3, 32), (4, 32), (5, 35)].map(|(m, n)| Case::linear(F8E4M3, [m, n, 112]).with_bias().load(rig));
    let mut easy = |_| allocations_in(|| layers.iter_mut().for_each(|layer| layer.easy(rig).unwrap()));
    assert!(matches!([0, 1].map(&mut easy), [(1..), 0]));
    let plan = layers[2].plan(rig).unwrap();
    let mut workspace = Buffer::workspace(rig.cudarc.as_ref(), plan.workspace_size());
    assert_eq!(allocations_in(|| layers[2].run_in(&plan, &mut workspace, &rig.stream).unwrap()), 0);
}

pub fn matmul_names_the_rules_of_the_library(rig: &Rig) {
    assert_refused(Case::linear(F8E5M2, [16; 3]).load(rig).plan(rig), "cuBLASLt cannot multiply E5M2 by E5M2");
    let squares = Case::linear(F8E4M3, [16; 3]).with_scales([Blocks128x128; 2]);
    assert_refused(squares.load(rig).plan(rig), "cuBLASLt takes 128 x 128 blocks of scales on one factor only");
}

/// Needs an sm_75.
pub fn matmul_names_what_an_old_gpu_lacks(rig: &Rig) {
    assert_refused(Case::linear(F8E4M3, [16; 3]).load(rig).plan(rig), "FP8 needs sm_89 or later, and cuda:1 is sm_75");
    assert_refused(Case::linear(Bf16, [16; 3]).load(rig).plan(rig), "a product of bf16 needs sm_80");
    assert_matches(rig, &Case { d: Term::dense(Bf16), ..Case::linear(F16, [5, 6, 7]) });
}
