//! Gradients that forward has computed.

use crate::suite::{Buffer, FLOATS, Rig, assert_refused, rounded};
use losshead::{DType, scale_gradient};

/// On the emulator, the last count has more patches than cubes.
pub fn a_gradient_is_scaled_in_place_or_rounded_once(rig: &Rig) {
    let gpu = rig.cudarc.as_ref();
    for (dtype, count) in FLOATS.into_iter().flat_map(|dtype| [0, 1, 4096, 13_000, 100_001].map(|count| (dtype, count)))
    {
        for factor in [1.0, -0.375] {
            let values: Vec<_> = (0..count).map(|at| f64::from(at) + 0.25).collect();
            let [mut source, upstream] = [&values[..], &[factor]].map(|it| Buffer::floats(gpu, dtype.math(), it));
            let mut gradient = Buffer::floats(gpu, dtype, &vec![f64::NAN; values.len()]);
            scale_gradient(Some(source.view(0)), upstream.view(0), gradient.view_mut(0), &rig.stream).unwrap();
            assert!(gradient.values().into_iter().eq(values.iter().map(|x| rounded(dtype, x * factor))));
            scale_gradient(None, upstream.view(0), source.view_mut(0), &rig.stream).unwrap();
            assert!(source.values().into_iter().eq(values.iter().map(|x| x * factor)));
        }
    }
    let (mut narrow, one) = (Buffer::floats(gpu, DType::Bf16, &[1.0; 2]), Buffer::floats(gpu, DType::F32, &[1.0]));
    assert_refused(scale_gradient(None, one.view(0), narrow.view_mut(0), &rig.stream), "`gradient`");
    assert_refused(scale_gradient(Some(one.view(0)), one.view(0), narrow.view_mut(0), &rig.stream), "`source`");
}
