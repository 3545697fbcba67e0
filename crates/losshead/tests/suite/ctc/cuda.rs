//! What only a GPU does: late errors, graphs and cudarc's types.

use super::errors::bad_samples;
use super::{Case, Rig, assert_close, assert_matches, assert_refused, capture};
use losshead::ctc::{self, Batch, Options, Plan};
use losshead::{Device, Error, Preference, Stream, View, ViewMut};

pub fn a_bad_sample_on_the_device_spares_the_others(rig: &Rig) {
    let expected = rig.run(&Case::zeros(4, 5, &[&[1, 2], &[3, 4], &[2]]));
    for (mut case, message) in bad_samples() {
        case.options.zero_infinity = true;
        let mut loaded = rig.load(&case).unwrap();
        loaded.fused(&rig.stream).unwrap();
        assert_eq!(rig.sibling().stream.check(), Ok(()));
        assert_eq!(rig.stream.check().unwrap_err().to_string(), message);
        assert_eq!(rig.stream.check(), Ok(()));

        let found = loaded.outputs();
        assert!(found.loss[1].is_nan() && found.loss[0] == expected.loss[0] && found.loss[2] == expected.loss[2]);
        let mut gradient = expected.gradient.clone();
        (0..4).for_each(|frame| gradient[case.row(frame, 1)].fill(0.0));
        assert_eq!(found.gradient, gradient, "{message}");
    }
}

/// The emulator runs cubes backwards and a GPU forwards, so one of them lets the bad sample write last.
pub fn a_bad_sample_among_concatenated_targets_spares_the_others(rig: &Rig) {
    for bad in 0..3 {
        let mut case = Case::random(3, [64, 3, 100], 10);
        case.storage.concatenated = true;
        let mut expected = rig.run(&case);
        case.input_lengths[bad] = 65;
        let mut loaded = rig.load(&case).unwrap();
        loaded.fused(&rig.stream).unwrap();
        assert!(rig.stream.check().is_err());
        (0..64).for_each(|frame| expected.gradient[case.row(frame, bad)].fill(0.0));
        assert!(loaded.outputs().gradient == expected.gradient, "sample {bad}");
    }
}

pub fn a_graph_replays_with_new_lengths(rig: &Rig) {
    for easy in [false, true] {
        let mut case = Case { input_lengths: vec![220; 2], ..Case::random(2, [220, 2, 11], 140) };
        case.storage.concatenated = easy;
        let mut it = rig.load(&case).unwrap();
        let graph = capture(rig, || {
            if easy {
                let gradient = it.inputs.as_gradient(&mut it.gradient);
                ctc::loss_and_gradient(&it.inputs.batch(), case.options, it.loss.view_mut(0), gradient, &rig.stream)
                    .unwrap();
            } else {
                it.fused(&rig.stream).unwrap();
            }
        });
        assert!(it.outputs().loss[0].is_nan(), "capturing must not run anything");
        for lengths in [[220, 220], [190, 201], [220, 221]] {
            it.inputs.integers[1].overwrite(&lengths);
            graph.launch().unwrap();
            case.input_lengths = lengths.into();
            assert_eq!(rig.stream.check().map(|()| it.outputs()), rig.try_run(&case));
        }
    }
}

pub fn host_labels_are_refused_under_capture(rig: &Rig) {
    let mut case = Case::zeros(3, 4, &[&[1]]);
    let mut on_device = rig.load(&case).unwrap();
    case.storage.on_host[1] = true;
    let mut on_host = rig.load(&case).unwrap();
    capture(rig, || {
        let message = "`input_lengths`: got host memory, expected device memory while a graph is being captured";
        assert_refused(on_host.fused(&rig.stream), message);
        on_device.fused(&rig.stream).unwrap();
    });
}

pub fn cudarc_buffers_work_and_host_inputs_do_not(rig: &Rig) {
    // A context of its own, with cudarc's tracking on: the buffers belong to another stream.
    let context = cudarc::driver::CudaContext::new(0).unwrap();
    let (own, other) = (context.new_stream().unwrap(), context.new_stream().unwrap());
    let stream = Stream::from_cudarc(&own).unwrap();
    let (logits, targets) = (other.alloc_zeros::<f32>(13).unwrap(), other.clone_htod(&[1i32, 2]).unwrap());
    let (mut loss, mut gradient) = (other.alloc_zeros::<f32>(1).unwrap(), other.alloc_zeros::<f32>(14).unwrap());
    let (offset_logits, shape, options) = (logits.slice(1..), [3, 1, 4], Options::default());
    let batch = Batch {
        input: View::from(&offset_logits).shaped(shape),
        targets: View::from(&targets),
        input_lengths: View::from(&[3]),
        target_lengths: View::from(&[2]),
    };
    ctc::loss_and_gradient(
        &batch,
        options,
        (&mut loss).into(),
        ViewMut::from(&mut gradient.slice_mut(2..)).shaped(shape),
        &stream,
    )
    .unwrap();
    assert_close(&[other.clone_dtoh(&loss).unwrap()[0].into()], &[(64.0f64 / 5.0).ln() / 2.0]);
    let first: Vec<f64> = other.clone_dtoh(&gradient).unwrap()[..4].iter().map(|&x| x.into()).collect();
    assert_close(&first, &[0.0, 0.0, 0.025, -0.275]);

    let on_host = Batch { input: View::from(&[0f32; 12]).shaped(shape), ..batch };
    assert_refused(
        ctc::loss(&on_host, options, (&mut loss).into(), &stream),
        "`input`: got memory on cpu, expected memory on cuda:0",
    );
    assert_refused(ctc::loss(&batch, options, (&mut [0f32]).into(), &Stream::cpu()), "`input`: got memory on cuda:0");
    // SAFETY: null is the default stream.
    let raw = unsafe { Stream::from_raw(0, std::ptr::null_mut()) }.unwrap();
    assert_refused(
        ctc::loss(&batch, options, (&mut loss).into(), &raw),
        "`input`: got a cudarc buffer with a raw stream",
    );
    let mut loaded = rig.load(&Case::zeros(3, 4, &[&[1]])).unwrap();
    assert_refused(loaded.fused(&Stream::cpu()), "`stream`: got a stream on cpu, expected the plan's device, cuda:0");
    assert_refused(Plan::new(*loaded.plan.problem(), Device::Cuda(99), Preference::default()), "there is no cuda:99");
}

pub fn a_workspace_too_large_for_the_gpu_is_an_error(rig: &Rig) {
    let case = Case::zeros(1, 4, &[&[1]]);
    let mut it = rig.load(&case).unwrap();
    let (batch, length) = (it.inputs.batch(), 1 << 22);
    let input = batch.input.strided([length, 1, 4], [0, 0, 1]);
    let huge = Batch { input, targets: batch.targets.strided([1, length], [0, 0]), ..batch };
    let result = ctc::loss(&huge, case.options, it.loss.view_mut(0), &rig.stream);
    assert!(matches!(result, Err(Error::OutOfMemory { device: Device::Cuda(0), .. })), "{result:?}");
    assert_matches(rig, &case);
}

/// Needs two GPUs.
pub fn devices_do_not_mix(first: &Rig, second: &Rig) {
    let case = Case::random(4, [20, 3, 9], 5);
    let (mut on_first, mut on_second) = (first.load(&case).unwrap(), second.load(&case).unwrap());
    let current = || cudarc::driver::result::ctx::get_current().unwrap();
    let before = current();
    on_first.fused(&first.stream).unwrap();
    on_second.fused(&second.stream).unwrap();
    assert_eq!(current(), before);
    assert_eq!(on_first.outputs(), on_second.outputs());
    assert_refused(on_first.fused(&second.stream), "`stream`: got a stream on cuda:1");
    on_first.loss = on_second.loss;
    assert_refused(on_first.fused(&first.stream), "`loss`: got memory on cuda:1, expected memory on cuda:0");
}
