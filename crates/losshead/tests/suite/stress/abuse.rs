//! Every operation under bad arguments, and under many threads.

use super::call::{Argument, Call, OPERATIONS};
use super::{FLOATS, Rig, for_cases};
use losshead::{DType, Operation};
use proptest::prelude::*;
use proptest::sample::{Index, select};

const HUGE: [usize; 6] = [(1 << 31) - 1, 1 << 31, 1 << 32, 1 << 61, 1 << 63, usize::MAX];

/// A way to make one argument invalid.
#[derive(Clone, Copy, Debug)]
enum Flaw {
    ShortBuffer,
    Bytes,
    HugeStride,
    /// With a stride of zero, so that the buffer has it.
    HugeSize,
    OtherSize,
    ExtraDimension,
    Overlap,
    BadInteger,
    ShortWorkspace,
}

impl Flaw {
    const ALL: [Self; 9] = {
        use Flaw::*;
        [ShortBuffer, Bytes, HugeStride, HugeSize, OtherSize, ExtraDimension, Overlap, BadInteger, ShortWorkspace]
    };

    /// Whether the call has a place for it.
    fn spoil(self, call: &mut Call, [which, place, how]: [Index; 3]) -> bool {
        let arguments = match self {
            Self::Overlap => call.outputs.iter_mut().collect(),
            Self::BadInteger => call.inputs.iter_mut().filter(|it| it.is_integer()).collect(),
            _ => call.inputs.iter_mut().chain(&mut call.outputs).collect::<Vec<_>>(),
        };
        let count = arguments.len().max(1);
        let Some(argument) = arguments.into_iter().nth(which.index(count)) else { return false };
        let axis = place.index(argument.shape.len());
        match self {
            Self::ShortBuffer => drop(argument.values.pop()),
            Self::Bytes => argument.dtype = DType::U8,
            Self::HugeStride => argument.strides[axis] = *how.get(&HUGE),
            Self::HugeSize => (argument.shape[axis], argument.strides[axis]) = (*how.get(&HUGE), 0),
            // Nothing else gives the width of targets, or the classes of an alignment.
            Self::OtherSize if argument.is_integer() && axis == 1 => return false,
            Self::OtherSize if call.operation == Operation::Align && axis == 2 => return false,
            Self::OtherSize => {
                argument.shape[axis] = *how.get(&[0, argument.shape[axis] + 1]);
                *argument = Argument::dense(argument.dtype, &argument.shape, |_| 1);
            }
            // A product's output may have a batch that its factors share.
            Self::ExtraDimension if call.operation == Operation::Matmul => return false,
            Self::ExtraDimension => {
                *argument = Argument::dense(argument.dtype, &[&[2], &argument.shape[..]].concat(), |_| 1)
            }
            Self::Overlap => argument.strides[axis] -= 1,
            Self::BadInteger => {
                let far = if argument.dtype == DType::I64 {
                    [i64::MIN, (1 << 32) + 1, i64::MAX]
                } else {
                    [-1, 1000, 1 << 24]
                };
                *place.get_mut(&mut argument.values) =
                    *how.get(&[[i32::MIN.into(), -2, i32::MAX.into()], far].concat());
            }
            Self::ShortWorkspace => call.shortfall = *how.get(&[1, usize::MAX]),
        }
        true
    }
}

pub fn a_spoiled_call_is_refused_and_the_next_is_right(rig: &Rig) {
    let sizes = (2..6usize, 2..40usize, 2..6usize, 2..20usize);
    let cases = (select(&OPERATIONS), select(&FLOATS), sizes, select(&Flaw::ALL), any::<[Index; 3]>());
    // Filling the workspace that a head would take for cuBLASLt is most of the time otherwise.
    let rig = &Rig { preference: rig.preference.with_workspace_limit(1 << 20), ..rig.sibling() };
    for_cases(rig, 400, cases, |rig, (operation, dtype, sizes, flaw, choices)| {
        let call = Call::new(operation, dtype, sizes.into());
        let (plan, mut spoiled) = (call.plan(rig).unwrap(), call.clone());
        if !flaw.spoil(&mut spoiled, choices) || (spoiled.shortfall > 0 && plan.workspace_size == 0) {
            return;
        }
        let expected = call.run(&plan, rig).unwrap();
        assert!(spoiled.run(&plan, rig).is_err(), "{spoiled:?}");
        if let Ok(own) = spoiled.plan(rig) {
            assert!(spoiled.run(&own, rig).is_err(), "{spoiled:?}");
        }
        assert!(call.run(&plan, rig).unwrap() == expected);
    });
}

pub fn sixteen_threads_on_shared_plans_give_the_bits_of_a_lone_run(rig: &Rig) {
    let planned = OPERATIONS.map(|operation| {
        let call = Call::new(operation, DType::Bf16, [5, 300, 9, 24]);
        let plan = call.plan(rig).unwrap();
        let expected = call.run(&plan, rig).unwrap();
        (call, plan, expected)
    });
    std::thread::scope(|scope| {
        for first in 0..16 {
            let planned = &planned;
            scope.spawn(move || {
                let own = rig.sibling();
                for (call, plan, expected) in planned.iter().cycle().skip(first).take(planned.len()) {
                    assert!(call.run(plan, &own).unwrap() == *expected, "{}", call.operation);
                }
            });
        }
    });
}
