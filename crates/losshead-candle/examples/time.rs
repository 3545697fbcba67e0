//! Prints the microseconds that one operation takes through candle, with the backward pass for a loss.
//! `python/benchmarks/sweep.py` runs it. The operation, sizes, type, spread and flags are those of `losshead bench`.
//!
//! ```sh
//! cargo run --release -p losshead-candle --example time -- cpu ctc 800,32,32,200 f32 1 --ragged --batch-major
//! ```

use candle_core::{DType, Device, Error, Result, Tensor, Var, bail};
use losshead_candle::*;
use std::time::{Duration, Instant};

const TRIAL: Duration = Duration::from_millis(20);

type Step = Box<dyn Fn() -> Result<()>>;

fn trained(loss: impl Fn() -> Result<Tensor> + 'static) -> Step {
    Box::new(move || loss()?.backward().map(drop))
}

struct Data {
    dtype: DType,
    spread: f32,
    is_ragged: bool,
    is_batch_major: bool,
}

fn step(operation: &str, sizes: &[usize], data: Data, device: &Device) -> Result<Step> {
    let Data { dtype, spread, is_ragged, is_batch_major } = data;
    let normal = |shape: &[usize], spread: f32| Tensor::randn(0.0, spread, shape, device)?.to_dtype(dtype);
    let leaf = |shape: &[usize]| Var::from_tensor(&normal(shape, spread)?);
    let frames_of = |frames, batch, width| {
        if is_batch_major {
            leaf(&[batch, frames, width])?.transpose(0, 1)
        } else {
            leaf(&[frames, batch, width]).map(Var::into_inner)
        }
    };
    let layer = |classes, hidden: usize| Var::from_tensor(&normal(&[classes, hidden], (hidden as f32).sqrt().recip())?);
    let labels = |shape: &[usize], classes: usize| {
        let label = |at: usize| (1 + at * 7919 % (classes - 1)) as i64;
        Tensor::from_iter((0..shape.iter().product()).map(label), device)?.reshape(shape)
    };
    let sequences = |frames: usize, batch, classes, width: usize| -> Result<_> {
        let share = |sample: usize| if is_ragged { 1.0 - 0.5 * sample as f64 / batch as f64 } else { 1.0 };
        let lengths = |full: usize| {
            Tensor::from_iter((0..batch).map(|sample| (full as f64 * share(sample)) as i64), &Device::Cpu)
        };
        Ok((labels(&[batch, width], classes)?, lengths(frames)?, lengths(width)?))
    };
    let row_labels = |rows: usize, classes| {
        let is_ignored = Tensor::from_iter((0..rows).map(|row| u8::from(is_ragged && row % 2 == 1)), device)?;
        is_ignored.where_cond(
            &Tensor::new(vec![CrossEntropyOptions::default().ignore_index; rows], device)?,
            &labels(&[rows], classes)?,
        )
    };
    Ok(match (operation, sizes) {
        ("ctc", &[frames, batch, classes, width]) => {
            let (input, (targets, frames, counts)) =
                (frames_of(frames, batch, classes)?, sequences(frames, batch, classes, width)?);
            trained(move || ctc_loss(&input, &targets, &frames, &counts, Default::default()))
        }
        ("linear-ctc", &[frames, batch, hidden, classes, width]) => {
            let (input, weight) = (frames_of(frames, batch, hidden)?, layer(classes, hidden)?);
            let (targets, frames, counts) = sequences(frames, batch, classes, width)?;
            trained(move || {
                linear_ctc_loss(&input, Linear::new(&weight, None), &targets, &frames, &counts, Default::default())
            })
        }
        ("margin", &[rows, classes, positives]) => {
            let (input, targets) = (leaf(&[rows, classes])?, labels(&[rows, positives], classes)?);
            trained(move || multilabel_margin_loss(&input, &targets, Reduction::Mean))
        }
        ("cross-entropy", &[rows, classes]) => {
            let (input, targets) = (leaf(&[rows, classes])?, row_labels(rows, classes)?);
            trained(move || cross_entropy(&input, &targets, None, Default::default()))
        }
        ("linear-cross-entropy", &[rows, hidden, classes]) => {
            let (input, weight, targets) =
                (leaf(&[rows, hidden])?, layer(classes, hidden)?, row_labels(rows, classes)?);
            trained(move || {
                linear_cross_entropy(&input, Linear::new(&weight, None), &targets, None, Default::default())
            })
        }
        ("matmul", &[m, n, k]) => {
            let (a, b, bias) = (normal(&[m, k], 1.0)?, normal(&[n, k], 1.0)?.t()?, normal(&[n], 1.0)?);
            Box::new(move || Matmul { bias: Some(&bias), ..Matmul::default() }.run(&a, &b).map(drop))
        }
        ("quantize", &[_, _]) => {
            let input = normal(sizes, 1.0)?;
            Box::new(move || quantize(&input, Scaling::Row).map(drop))
        }
        _ => bail!("there is no {operation} with {} sizes", sizes.len()),
    })
}

fn main() -> Result<()> {
    let [device, operation, sizes, dtype, spread, flags @ ..] = &std::env::args().skip(1).collect::<Vec<_>>()[..]
    else {
        bail!("expected cpu or cuda, an operation, its sizes, a type and a spread")
    };
    let device = if device == "cuda" { Device::new_cuda(0)? } else { Device::Cpu };
    let sizes = sizes.split(',').map(|size| size.parse().map_err(Error::wrap)).collect::<Result<Vec<_>>>()?;
    let [is_ragged, is_batch_major] = ["--ragged", "--batch-major"].map(|flag| flags.iter().any(|it| it == flag));
    let (dtype, spread) = (dtype.parse().map_err(Error::wrap)?, spread.parse().map_err(Error::wrap)?);
    let step = step(operation, &sizes, Data { dtype, spread, is_ragged, is_batch_major }, &device)?;
    let mean_of = |calls: u32| -> Result<_> {
        let start = Instant::now();
        (0..calls).try_for_each(|_| step())?;
        device.synchronize()?;
        Ok(start.elapsed() / calls)
    };
    mean_of(1)?;
    let calls = TRIAL.div_duration_f64(mean_of(1)?).ceil() as u32;
    let mut times = (0..7).map(|_| mean_of(calls)).collect::<Result<Vec<_>>>()?;
    times.sort();
    println!("{:.1}", times[3].as_secs_f64() * 1e6);
    Ok(())
}
