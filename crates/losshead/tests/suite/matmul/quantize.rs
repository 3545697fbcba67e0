//! Quantising, which must give the bits of its definition.

use super::case::Matrix;
use super::{Buffer, Order, Rig, Term, assert_refused, greatest_finite, rounded};
use losshead::DType::{self, Bf16, F8E4M3, F8E5M2, F16, F32, F64};
use losshead::Result;
use losshead::matmul::Scaling;
use losshead::quantize::quantize;
use rand::prelude::*;

/// The elements and the scales.
fn quantized(rig: &Rig, input: &Matrix, output: Term, scaling: Scaling) -> Result<(Vec<f64>, Vec<f64>)> {
    let ([batch, rows, _], values) = (input.shape, vec![f64::NAN; input.values.len()]);
    let (input, mut output) =
        (input.clone().load(rig, false), Matrix { term: output, values, ..*input }.load(rig, true));
    let count = if scaling == Scaling::Tensor { 1 } else { batch * rows };
    let mut scales = Buffer::floats(rig.cudarc.as_ref(), F32, &vec![-1.0; count]);
    let view = if scaling == Scaling::Tensor { scales.view_mut(0) } else { scales.view_mut(0).shaped([batch, rows]) };
    quantize(input.view(), scaling, output.view_mut(), view, &rig.stream)?;
    Ok((output.written(), scales.values()))
}

fn reference(input: &Matrix, output: DType, scaling: Scaling) -> (Vec<f64>, Vec<f64>) {
    let [batch, rows, columns] = input.shape;
    let (groups, length) = if scaling == Scaling::Tensor { (1, input.values.len()) } else { (batch * rows, columns) };
    let (mut elements, mut scales) = (Vec::new(), Vec::new());
    for values in (0..groups).map(|group| &input.values[group * length..][..length]) {
        let amax = values.iter().fold(0.0, |amax: f64, value| amax.max(value.abs()));
        let scale = rounded(F32, amax / greatest_finite(output)).max(f32::MIN_POSITIVE.into());
        elements.extend(values.iter().map(|value| rounded(output, rounded(F32, value * rounded(F32, 1.0 / scale)))));
        scales.push(scale);
    }
    (elements, scales)
}

pub fn quantize_gives_the_bits_of_its_definition(rig: &Rig) {
    let shapes = [
        [1, 1, 1],
        [2, 3, 0],
        [1, 0, 5],
        [2, 150, 7],
        [3, 5, 128],
        [1, 9, 531],
        [1, 257, 48],
        [1, 2, 4112],
        [1, 2, 33_001],
    ];
    let (rng, orders) =
        (&mut SmallRng::seed_from_u64(0), [Order::TimeMajor, Order::Pitched, Order::Gapped, Order::BatchMajor]);
    for (turn, shape) in shapes.into_iter().flat_map(|shape| (0..12).map(move |turn| (turn, shape))) {
        let mut term = |dtype| match turn < 6 {
            true => Term { transposed: turn == 2, ..Term::dense(dtype) },
            false => {
                Term { order: *orders.choose(rng).unwrap(), transposed: rng.random_bool(0.2), ..Term::dense(dtype) }
            }
        };
        let (term, output) = (term([F16, Bf16, F32][turn % 3]), term([F8E4M3, F8E5M2][turn / 2 % 2]));
        let value = |_| rounded(term.dtype, rng.random_range(-1.0..1.0f64).powi(7) * 900.0);
        let input = Matrix { term, shape, values: (0..shape.iter().product()).map(value).collect() };
        let scaling = [Scaling::Tensor, Scaling::Row][turn % 2];
        let found = quantized(rig, &input, output, scaling).unwrap();
        assert!(found == reference(&input, output.dtype, scaling), "{shape:?} {term:?} {output:?} {scaling:?}");
    }
}

pub fn quantize_keeps_zeros_and_shows_poison_in_the_scale(rig: &Rig) {
    let values = vec![0.0, 0.0, 1.0, f64::NAN, f64::NEG_INFINITY, 1.0, 448.0, -3.0];
    let input = Matrix { term: Term::dense(F32), shape: [1, 4, 2], values };
    let (elements, scales) = quantized(rig, &input, Term::dense(F8E4M3), Scaling::Row).unwrap();
    assert_eq!(format!("{elements:?}"), "[0.0, 0.0, NaN, NaN, NaN, 0.0, 448.0, -3.0]");
    assert_eq!(format!("{scales:?}"), format!("{:?}", [f32::MIN_POSITIVE.into(), f64::NAN, f64::INFINITY, 1.0]));

    assert_refused(quantized(rig, &input, Term::dense(F16), Scaling::Row), "`output`: got type f16");
    assert_refused(quantized(rig, &input, Term::dense(F8E4M3), Scaling::Blocks1x128), "`scaling`: got Blocks1x128");
    let input = Matrix { term: Term::dense(F64), ..input };
    assert_refused(quantized(rig, &input, Term::dense(F8E4M3), Scaling::Row), "`input`: got type f64");
}
