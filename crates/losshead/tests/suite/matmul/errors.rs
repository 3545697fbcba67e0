//! What a product refuses.

use super::{Buffer, Case, Order, Rig, Term, assert_refused};
use losshead::DType::{Bf16, F8E4M3, F16, F32, F64, I32};
use losshead::matmul::{Activation, MAX_SIZE, Plan, Problem, Scaling, multiply};
use losshead::{Operation, Precision};

pub fn matmul_names_types_that_do_not_go_together(rig: &Rig) {
    let (half, fp8) = (Case::linear(F16, [4; 3]), Case::linear(F8E4M3, [4; 3]));
    let blocks = fp8.with_scales([Scaling::Blocks1x128; 2]);
    let refusals = [
        (Case { b: Term::dense(Bf16), ..half }, "`b`: got type bf16, expected f16"),
        (Case { d: Term::dense(F64), ..half }, "`d`: got type f64"),
        (Case { d: Term::dense(F32), ..Case::linear(F64, [4; 3]) }, "`d`: got type f32, expected f64"),
        (Case { d: Term::dense(F8E4M3), in_place: true, ..fp8 }, "`c`: got type f8e4m3"),
        (half.with_scales([Scaling::Tensor; 2]), "`a_scale`: got a scale for f16"),
        (Case { d_scale: Some(0.25), ..fp8 }, "`d_scale`: got a scale for bf16"),
        (Case { scales: [blocks.scales[0], None], ..fp8 }, "`b_scale`: got none"),
        (
            Case { scales: [Some((Scaling::Row, Term::dense(F16))), None], ..fp8 },
            "`a_scale`: got type f16, expected f32",
        ),
        (Case { workspace_limit: Some(0), ..fp8 }, "`workspace_limit`: got 0 bytes"),
    ];
    for (case, message) in refusals {
        assert_refused(case.load(rig).easy(rig), message);
    }
    let plan = |problem| Plan::new(problem, rig.stream.device(), rig.preference);
    assert_refused(plan(Problem::linear(I32, 1, 1, 1)), "`a`: got type i32");
    assert_refused(plan(Problem::linear(F32, 1, MAX_SIZE + 1, 1)), "`batch x n`: got 1073741825");
    let mut problem = Problem::linear(F32, 3, 3, 3);
    problem.d.strides[1] = usize::MAX;
    assert_refused(plan(problem), "`d`: got strides");
}

pub fn matmul_names_views_that_do_not_fit(rig: &Rig) {
    let case = Case::linear(F8E4M3, [3, 5, 7]).with_bias();
    let mut loaded = case.load(rig);
    let plan = loaded.plan(rig).unwrap();
    let sku = plan.sku();
    assert_eq!(
        (sku.operation, sku.dtype, plan.precision_guarantee().precision),
        (Operation::Matmul, F8E4M3, Precision::Full)
    );
    let refusals = [
        (Case { sizes: [1, 4, 5, 7], ..case }, "`batch, m, n, k`: got [1, 4, 5, 7], expected [1, 3, 5, 7]"),
        (Case { b: Term::dense(F8E4M3), ..case }, "`b`: got strides [0, 5, 1], expected [0, 1, 7]"),
        (Case { bias: None, ..case }, "`bias`: got None"),
        (Case { in_place: true, ..case }, "`c`: got Some(InPlace), expected None"),
        (Case { amax: true, ..case }, "`amax`: got Some"),
        (Case { activation: Activation::Relu, ..case }, "`activation`: got Relu, expected Identity"),
    ];
    for (other, message) in refusals {
        assert_refused(other.load(rig).run(&plan, rig), message);
    }
    let offset = Case { a: Term { order: Order::Offset, ..case.a }, ..case }.load(rig).run(&plan, rig);
    match rig.cudarc {
        Some(_) => assert_refused(offset, "`a`: got a misaligned address"),
        None => offset.unwrap(),
    }
    let mut short = Buffer::workspace(rig.cudarc.as_ref(), plan.workspace_size() - 1);
    assert_refused(loaded.run_in(&plan, &mut short, &rig.stream), "`workspace`: got");
    assert_refused(plan.with_algorithm("fastest"), "`algorithm`: got \"fastest\"");

    let mut operands = loaded.operands();
    operands.b = operands.b.transposed();
    assert_refused(
        multiply(&mut operands, rig.preference, &rig.stream),
        "`b`: got shape [1, 5, 7], expected shape [1, 7, 5]",
    );
    operands.b = operands.b.transposed();
    operands.d = operands.d.strided([3, 5], [1, 1]);
    assert_refused(multiply(&mut operands, rig.preference, &rig.stream), "`d`: got strides [1, 1]");
    assert!(loaded.d.written().iter().all(|value| value.is_nan()), "a refused run must write nothing");
}
