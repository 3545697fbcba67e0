//! Every type, layout, epilogue and scale mode against the reference.

use super::super::for_seeds;
use super::reference::compare;
use super::{Case, Order, Rig, Term, assert_all_match, assert_matches};
use losshead::DType::{self, Bf16, F8E4M3, F8E5M2, F16, F32, F64};
use losshead::matmul::Activation::{self, GeluTanh, Identity, Relu};
use losshead::matmul::Scaling::{self, Blocks1x128, Blocks128x128, Row, Tensor};
use losshead::{Error, Precision};
use rand::prelude::*;

const FACTORS: [[DType; 2]; 7] =
    [[F16; 2], [Bf16; 2], [F32; 2], [F64; 2], [F8E4M3; 2], [F8E4M3, F8E5M2], [F8E5M2, F8E4M3]];
const OUTPUTS: [DType; 5] = [F16, Bf16, F32, F8E4M3, F8E5M2];
const ACTIVATIONS: [Activation; 3] = [Identity, Relu, GeluTanh];
const ORDERS: [Order; 6] =
    [Order::TimeMajor, Order::TimeMajor, Order::Pitched, Order::BatchMajor, Order::FramesLast, Order::Gapped];

/// All the pairs that a GPU takes.
fn scalings() -> Vec<[Option<Scaling>; 2]> {
    let kinds = [None, Some(Tensor), Some(Row), Some(Blocks1x128), Some(Blocks128x128)];
    let has_blocks = |pair: &[_; 2]| pair.contains(&Some(Blocks1x128)) || pair.contains(&Some(Blocks128x128));
    let pairs = kinds.into_iter().flat_map(|a| kinds.map(|b| [a, b]));
    pairs.filter(|pair| !(has_blocks(pair) && pair.contains(&None)) && *pair != [Some(Blocks128x128); 2]).collect()
}

fn typed([a, b]: [DType; 2], d: DType, sizes: [usize; 3]) -> Case {
    let mut case = Case::linear(a, sizes);
    (case.b.dtype, case.d.dtype, case.d_scale) = (b, d, (d.size() == 1).then_some(4.0));
    case
}

pub fn matmul_of_every_type_and_epilogue_matches_the_reference(rig: &Rig) {
    let mut cases = Vec::new();
    for factors in FACTORS {
        for &d in if factors[0] == F64 { &[F64][..] } else { &OUTPUTS } {
            for (activation, extras) in ACTIVATIONS.into_iter().flat_map(|it| (0..8).map(move |extras| (it, extras))) {
                let mut case =
                    Case { activation, alpha: 0.75, beta: -1.5, ..typed(factors, d, [24, 48, 80]) }.with_bias();
                case.c = case.bias.filter(|_| extras & 1 != 0).map(|bias| Term::dense(bias.dtype));
                (case.bias, case.amax) = (case.bias.filter(|_| extras & 2 != 0), extras & 4 != 0);
                cases.push(if factors[0].size() == 1 { case.with_scales([Tensor; 2]) } else { case });
            }
        }
    }
    assert_all_match(rig, cases);
}

pub fn matmul_with_every_pair_of_scales_matches_the_reference(rig: &Rig) {
    let mut cases = Vec::new();
    for (turn, pair) in scalings().into_iter().enumerate() {
        for (index, sizes) in [[256, 128, 512], [133, 137, 300], [1, 8, 16]].into_iter().enumerate() {
            let mut case = typed(FACTORS[4 + (turn + index) % 3], OUTPUTS[(turn + index) % 5], sizes).with_bias();
            case.scales = pair.map(|scaling| Some((scaling?, Term { transposed: true, ..Term::dense(F32) })));
            (case.sizes[0], case.activation) = (1 + turn % 2 * index, ACTIVATIONS[turn % 3]);
            cases.push(case);
        }
    }
    assert_all_match(rig, cases);
}

/// A case in which everything is drawn at random. Half have sizes that tensor cores like.
fn drawn(seed: u64, largest: usize) -> Case {
    let rng = &mut SmallRng::seed_from_u64(seed);
    let (factors, unit) = (*FACTORS.choose(rng).unwrap(), *[1, 16].choose(rng).unwrap());
    let sizes = [(); 3].map(|()| match rng.random_range(0..12) {
        0 => rng.random_range(0..3),
        1..8 => rng.random_range(1..=48 / unit) * unit,
        _ => rng.random_range(1..=largest / unit) * unit,
    });
    let usual = if factors[0].size() == 1 { Bf16 } else { factors[0] };
    let mut dtype =
        |count: usize| if usual == F64 || rng.random_bool(0.6) { usual } else { OUTPUTS[rng.random_range(0..count)] };
    let (d, c, bias) = (dtype(5), dtype(3), dtype(3));
    let [a, b, c, d, bias, a_scale, b_scale] = [factors[0], factors[1], c, d, bias, F32, F32].map(|dtype| Term {
        dtype,
        order: *ORDERS.choose(rng).unwrap(),
        transposed: rng.random_bool(0.4),
        shared: rng.random_bool(0.4),
    });
    let [a_scaling, b_scaling] = if a.dtype.size() == 1 { *scalings().choose(rng).unwrap() } else { [None; 2] };
    Case {
        seed,
        sizes: [*[0, 1, 1, 1, 1, 1, 2, 2, 3, 3].choose(rng).unwrap(), sizes[0], sizes[1], sizes[2]],
        a,
        b,
        d,
        c: rng.random_bool(0.4).then_some(c),
        in_place: d.dtype.size() > 1 && rng.random_bool(0.2),
        bias: rng.random_bool(0.5).then_some(bias),
        scales: [a_scaling.zip(Some(a_scale)), b_scaling.zip(Some(b_scale))],
        d_scale: (d.dtype.size() == 1 && rng.random()).then_some(24.0),
        amax: rng.random_bool(0.2),
        offset_scalars: rng.random(),
        alpha: *[1.0, -0.375].choose(rng).unwrap(),
        beta: *[1.0, 0.0, 2.5].choose(rng).unwrap(),
        activation: *ACTIVATIONS.choose(rng).unwrap(),
        precision: if rng.random_bool(0.2) { Precision::Reduced } else { Precision::Full },
        workspace_limit: None,
    }
}

pub fn matmul_of_random_problems_matches_the_reference(rig: &Rig) {
    for_seeds(rig, |rig, round| assert_all_match(rig, (700 * (round - 1)..700 * round).map(|seed| drawn(seed, 176))));
}

pub fn matmul_of_a_thousand_rows_matches_the_reference(rig: &Rig) {
    assert_all_match(rig, (1000..1060).map(|seed| Case { amax: false, ..drawn(seed, 1200) }));
}

/// Rows of an odd length start at every offset within a vector.
pub fn matmul_copies_long_rows_at_every_alignment(rig: &Rig) {
    let long = |dtype, order| {
        let (mut case, c) = (typed([dtype; 2], dtype, [17, 531, 515]).with_bias(), Term { order, ..Term::dense(Bf16) });
        (case.a.order, case.d.order, case.c, case.sizes[0]) = (order, order, Some(c), 2);
        case
    };
    let orders = [Order::TimeMajor, Order::Gapped, Order::Pitched];
    let padded_rows = Case::linear(F8E4M3, [3, 5, 600]).with_scales([Blocks1x128; 2]);
    assert_all_match(
        rig,
        orders.into_iter().flat_map(|order| [long(Bf16, order), long(F8E4M3, order)]).chain([padded_rows]),
    );
}

/// On a GPU this forces the most parts.
pub fn matmul_runs_within_the_workspace_that_a_refusal_names(rig: &Rig) {
    let mut parted = 0;
    for seed in 2000..2150 {
        let mut case = Case { workspace_limit: Some(0), ..drawn(seed, 144) };
        case.sizes[2] += 256;
        if let Err(Error::InvalidArgument { argument: "workspace_limit", expected, .. }) = case.load(rig).plan(rig) {
            case.workspace_limit = expected.split(' ').find_map(|word| word.parse().ok());
        }
        let plan = assert_matches(rig, &case);
        assert!(Some(plan.workspace_size()) <= case.workspace_limit);
        parted += usize::from(plan.sku().variant.starts_with("calls-3"));
    }
    assert!(parted > 30 || rig.cudarc.is_none(), "{parted}");
}

pub fn matmul_of_thousands_of_odd_columns_matches_the_reference(rig: &Rig) {
    let wide = |dtype| Case::linear(dtype, [700, 50257, 72]).with_bias();
    // Large enough that staging a misaligned `[k, n]` factor pays.
    let tall = Case { b: Term::dense(Bf16), ..Case::linear(Bf16, [2048, 1001, 2051]) };
    let by_row = Term::dense(F16);
    let tiny = |dtype| Case { sizes: [70_000, 2, 8, 16], ..Case::linear(dtype, [0; 3]) }.with_bias();
    assert_all_match(
        rig,
        [
            wide(F8E4M3).with_scales([Row; 2]),
            Case { b: by_row, ..wide(F16) },
            tall,
            tiny(Bf16),
            tiny(F32),
            tiny(F8E4M3),
        ],
    );
}

pub fn matmul_repeats_bit_for_bit_from_many_threads(rig: &Rig) {
    for case in [Case::linear(F32, [96, 112, 400]), Case::linear(F8E4M3, [40, 77, 100]).with_scales([Row; 2])] {
        let cases = [0, 1, 2, 3].map(|seed| Case { seed, ..case.with_bias() });
        let plan = cases[0].load(rig).plan(rig).unwrap();
        std::thread::scope(|scope| {
            for (case, plan, own) in cases.map(|case| (case, &plan, rig.sibling())) {
                scope.spawn(move || {
                    let mut loaded = case.load(&own);
                    loaded.easy(&own).unwrap();
                    assert_eq!(compare(&loaded, plan), Ok(()));
                    let expected = loaded.d.written();
                    for _ in 0..10 {
                        loaded.run(plan, &own).unwrap();
                        assert!(loaded.d.written() == expected);
                    }
                });
            }
        });
    }
}
