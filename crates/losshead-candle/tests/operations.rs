//! Each test runs on the CPU and, with the `cuda` feature and `--ignored`, on GPU 0.

use candle_core::{D, DType, Device, IndexOp, Result, Tensor, Var};
use losshead_candle::*;

/// Repeatable values from -2 to 2, in f64.
fn noise(shape: &[usize], device: &Device) -> Result<Tensor> {
    let count: usize = shape.iter().product();
    let values = (0..count).map(|index| 2.0 * ((index * index + count) as f64).sin());
    Tensor::from_iter(values, device)?.reshape(shape)
}

fn values(tensor: &Tensor) -> Result<Vec<f64>> {
    tensor.to_device(&Device::Cpu)?.to_dtype(DType::F64)?.flatten_all()?.to_vec1()
}

#[track_caller]
fn assert_near(found: &Tensor, expected: &Tensor, bound: f64) {
    assert_eq!(found.dims(), expected.dims());
    for (found, expected) in values(found).unwrap().into_iter().zip(values(expected).unwrap()) {
        assert!((found - expected).abs() <= bound * expected.abs().max(1.0), "{found}, expected {expected}");
    }
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(result: Result<T>, words: &str) {
    let message = result.unwrap_err().to_string();
    assert!(message.contains(words), "{message}");
}

/// The sum over every path of three frames that spells each target, in candle's own operations.
fn ctc_by_paths(logits: &Tensor, targets: &[&[usize]]) -> Result<Tensor> {
    let (log_probs, classes) = (logits.broadcast_sub(&logits.log_sum_exp(2)?.unsqueeze(2)?)?, logits.dim(2)?);
    let loss = |(sample, target): (usize, &&[usize])| {
        let paths = (0..classes.pow(3)).map(|code| [code % classes, code / classes % classes, code / classes.pow(2)]);
        let spells = |path: &[usize; 3]| {
            path.chunk_by(|a, b| a == b).map(|run| run[0]).filter(|&class| class > 0).eq(target.iter().copied())
        };
        let score = |path: [usize; 3]| {
            log_probs.i((0, sample, path[0]))?
                + log_probs.i((1, sample, path[1]))?
                + log_probs.i((2, sample, path[2]))?
        };
        Tensor::stack(&paths.filter(spells).map(score).collect::<Result<Vec<_>>>()?, 0)?.exp()?.sum(0)?.log()?.neg()
    };
    Tensor::stack(&targets.iter().enumerate().map(loss).collect::<Result<Vec<_>>>()?, 0)
}

fn ctc_and_its_gradient_match_a_sum_over_paths(device: &Device) -> Result<()> {
    let options = CtcOptions { reduction: Reduction::None, ..CtcOptions::default() };
    let upstream = Tensor::new(&[0.5f64, -3.0], device)?;
    for (dtype, bound) in [(DType::F64, 1e-10f64), (DType::F32, 1e-5), (DType::BF16, 1e-2), (DType::F16, 2e-3)] {
        for place in [&Device::Cpu, device] {
            // Batch-major, and offset by a sample.
            let stored = Var::from_tensor(&noise(&[3, 3, 4], device)?.to_dtype(dtype)?)?;
            let logits = stored.narrow(0, 1, 2)?.transpose(0, 1)?;
            let (targets, frames) = (Tensor::new(&[1u32, 2, 3], place)?, Tensor::new(&[3i64, 3], place)?);
            let found = ctc_loss(&logits, &targets, &frames, &Tensor::new(&[2u8, 1], place)?, options)?;
            let expected = ctc_by_paths(&logits.to_dtype(DType::F64)?, &[&[1, 2], &[3]])?;
            assert_eq!(found.dtype(), if dtype == DType::F64 { dtype } else { DType::F32 });
            assert_near(&found, &expected, bound.min(1e-5));
            let gradients = |loss: Tensor| (loss.to_dtype(DType::F64)? * &upstream)?.sum_all()?.backward();
            assert_near(gradients(found)?.get(&stored).unwrap(), gradients(expected)?.get(&stored).unwrap(), bound);
        }
    }
    Ok(())
}

/// Smoothed and weighted, in candle's own operations. The second row is ignored.
fn entropy_by_definition(logits: &Tensor, weights: &Tensor) -> Result<Tensor> {
    let surprises = logits.log_sum_exp(1)?.unsqueeze(1)?.broadcast_sub(logits)?.broadcast_mul(weights)?;
    let shares = [[0.125f64, 0.125, 0.625, 0.125], [0.0; 4], [0.625, 0.125, 0.125, 0.125]];
    (surprises * Tensor::new(&shares, logits.device())?)?.sum(1)
}

fn heads_and_cross_entropy_match_their_definitions(device: &Device) -> Result<()> {
    let [input, weight, bias] =
        [&[3, 2, 5][..], &[4, 5], &[4]].map(|shape| Var::from_tensor(&noise(shape, device).unwrap()).unwrap());
    let (logits, rows) = (input.broadcast_matmul(&weight.t()?)?.broadcast_add(&bias)?, input.i((.., 1))?);
    let (linear, weights) = (Linear::new(&weight, Some(&bias)), Tensor::new(&[0.5f64, 1.0, 2.0, 3.0], device)?);
    let (labels, targets) = (Tensor::new(&[2i64, -100, 0], device)?, Tensor::new(&[1u32, 2, 3], device)?);
    let (frames, lengths) = (Tensor::new(&[3u32, 3], device)?, Tensor::new(&[2u32, 1], &Device::Cpu)?);
    for reduction in [Reduction::None, Reduction::Sum] {
        let options = CrossEntropyOptions { reduction, label_smoothing: 0.5, ..Default::default() };
        let (of_rows, of_speech) =
            (entropy_by_definition(&logits.i((.., 1))?, &weights)?, ctc_by_paths(&logits, &[&[1, 2], &[3]])?);
        for (found, expected) in [
            (cross_entropy(&logits.i((.., 1))?, &labels, Some(&weights), options)?, &of_rows),
            (linear_cross_entropy(&rows, linear, &labels, Some(&weights), options)?, &of_rows),
            (
                linear_ctc_loss(
                    &input,
                    linear,
                    &targets,
                    &frames,
                    &lengths,
                    CtcOptions { reduction, ..Default::default() },
                )?,
                &of_speech,
            ),
        ] {
            let expected = if reduction == Reduction::Sum { expected.sum_all()? } else { expected.clone() };
            assert_near(&found, &expected, 1e-10);
            let (found, expected) = (found.sqr()?.sum_all()?.backward()?, expected.sqr()?.sum_all()?.backward()?);
            for variable in [&input, &weight, &bias] {
                assert_near(found.get(variable).unwrap(), expected.get(variable).unwrap(), 1e-9);
            }
        }
    }
    let frozen = linear_cross_entropy(&rows, Linear::new(&weight.detach(), None), &labels, None, Default::default())?
        .backward()?;
    assert!(frozen.get(&weight).is_none() && frozen.get(&input).is_some());
    Ok(())
}

fn an_empty_target_costs_its_blanks(device: &Device) -> Result<()> {
    let (logits, targets) = (Tensor::zeros((3, 1, 4), DType::F32, device)?, Tensor::zeros(0, DType::U32, device)?);
    let (frames, labels) = (Tensor::new(&[3u32], device)?, Tensor::new(&[0u32], device)?);
    let loss = ctc_loss(&logits, &targets, &frames, &labels, CtcOptions::default())?;
    assert_near(&loss, &Tensor::new(3.0 * 4f64.ln(), device)?, 1e-6);
    Ok(())
}

fn margin_has_the_known_loss_and_gradient(device: &Device) -> Result<()> {
    let (scores, targets) = (Var::new(&[0.5f32, 0.0, 0.25, 1.0], device)?, Tensor::new(&[1i64, 3, -1], device)?);
    for reduction in [Reduction::None, Reduction::Sum, Reduction::Mean] {
        let loss = multilabel_margin_loss(&scores, &targets, reduction)?;
        assert_eq!(loss.to_scalar::<f32>()?, 0.875);
        assert_eq!((loss * 2.0)?.backward()?.get(&scores).unwrap().to_vec1::<f32>()?, [1.0, -1.0, 1.0, -1.0]);
    }
    let rows = multilabel_margin_loss(&scores.broadcast_left(3)?, &targets.broadcast_left(3)?, Reduction::None)?;
    assert_eq!(rows.to_vec1::<f32>()?, [0.875; 3]);
    Ok(())
}

fn a_bad_label_is_an_error_once(device: &Device) -> Result<()> {
    let scores = Var::zeros((2, 4), DType::F32, device)?;
    let loss = |label: i64| multilabel_margin_loss(&scores, &Tensor::new(&[[0], [label]], device)?, Reduction::Mean);
    for is_checked in [true, false] {
        let late = loss(4).and_then(|bad| {
            device.synchronize()?;
            let found = if is_checked { check(device) } else { loss(0).map(drop) };
            bad.backward()?;
            found
        });
        assert_refused(late, "sample 1 has label 4");
        check(device)?;
    }
    assert_eq!(loss(1)?.to_scalar::<f32>()?, 0.75);
    Ok(())
}

fn matmul_adds_every_term_and_broadcasts_batches(device: &Device) -> Result<()> {
    for (a, b) in
        [(&[5, 8][..], &[6, 8][..]), (&[2, 5, 8], &[1, 6, 8]), (&[2, 3, 5, 8], &[6, 8]), (&[2, 1, 5, 8], &[2, 3, 6, 8])]
    {
        let (a, b) = (noise(a, device)?, noise(b, device)?.t()?);
        let (c, bias) = (noise(&[5, 1], device)?, noise(&[6], device)?);
        let sums = (a.broadcast_matmul(&b.contiguous()?)? * 0.5)?.broadcast_add(&(&c * -2.0)?)?.broadcast_add(&bias)?;
        let layer = Matmul {
            c: Some(&c),
            bias: Some(&bias),
            alpha: 0.5,
            beta: -2.0,
            activation: Activation::Relu,
            ..Matmul::default()
        };
        let (found, amax) = layer.run_with_amax(&a, &b)?;
        assert_near(&found, &sums.relu()?, 1e-12);
        assert_near(&amax, &sums.relu()?.max_all()?, 1e-6);
    }
    Ok(())
}

fn an_fp8_layer_multiplies_what_quantize_gave(device: &Device) -> Result<()> {
    for scaling in [Scaling::Tensor, Scaling::Row] {
        let quantized = |shape: &[usize]| -> Result<_> {
            let input = noise(shape, device)?.to_dtype(DType::BF16)?;
            let (elements, scales) = quantize(&input, scaling)?;
            // candle never returns from converting FP8 straight to f64.
            let exact = |it: &Tensor| it.to_device(&Device::Cpu)?.to_dtype(DType::F32)?.to_dtype(DType::F64);
            let restored = exact(&elements)?.broadcast_mul(&exact(&scales)?.unsqueeze(D::Minus1)?)?;
            assert_near(&restored, &input, 1.0 / 16.0);
            Ok((elements, scales, restored))
        };
        let ((a, a_scale, a_exact), (w, w_scale, w_exact)) = (quantized(&[2, 2, 8, 32])?, quantized(&[16, 32])?);
        let layer =
            Matmul { a_scale: Some((scaling, &a_scale)), b_scale: Some((scaling, &w_scale)), ..Matmul::default() };
        let found = layer.run(&a, &w.t()?)?;
        assert_eq!(found.dtype(), DType::BF16);
        assert_near(&found, &a_exact.broadcast_matmul(&w_exact.t()?)?, 1e-2);
    }
    Ok(())
}

fn wrong_arguments_are_named(device: &Device) -> Result<()> {
    let (square, variable) = (noise(&[2, 2], device)?, Var::zeros((2, 2), DType::F64, device)?);
    assert_refused(Matmul::default().run(&square, &variable), "`b`: got a tensor that tracks gradients");
    assert_refused(quantize(&variable, Scaling::Row), "`input`: got a tensor that tracks gradients");
    assert_refused(Matmul::default().run(&square, &noise(&[2], device)?), "got shapes [2, 2] and [2]");
    assert_refused(Matmul::default().run(&square, &noise(&[3, 2], device)?), "`b`: got shape [3, 2]");
    assert_refused(multilabel_margin_loss(&square, &square, Reduction::Sum), "`targets`: got type f64");
    assert_refused(
        multilabel_margin_loss(&square.to_dtype(DType::U8)?, &square, Reduction::Sum),
        "`input`: got type u8",
    );
    let deep = noise(&[1, 1, 2, 2], device)?;
    assert_refused(
        ctc_loss(&deep, &square, &square, &square, CtcOptions::default()),
        "`input`: got shape [1, 1, 2, 2]",
    );
    Ok(())
}

macro_rules! on_each_device {
    ($($test:ident),* $(,)?) => {
        mod cpu {$(
            #[test]
            fn $test() -> candle_core::Result<()> {
                super::$test(&candle_core::Device::Cpu)
            }
        )*}
        mod cuda {$(
            #[test]
            #[ignore = "needs a GPU and the `cuda` feature"]
            fn $test() -> candle_core::Result<()> {
                super::$test(&candle_core::Device::new_cuda(0)?)?;
                super::$test(&candle_core::Device::new_cuda_with_stream(0)?)
            }
        )*}
    };
}

on_each_device!(
    ctc_and_its_gradient_match_a_sum_over_paths,
    heads_and_cross_entropy_match_their_definitions,
    an_empty_target_costs_its_blanks,
    margin_has_the_known_loss_and_gradient,
    a_bad_label_is_an_error_once,
    matmul_adds_every_term_and_broadcasts_batches,
    an_fp8_layer_multiplies_what_quantize_gave,
    wrong_arguments_are_named,
);
