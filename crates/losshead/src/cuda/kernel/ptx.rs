//! Every inline-PTX operation. The emulator in `tests/` implements each opcode here.
//!
//! Plane operations need all 32 lanes to take part.

use cubecl_core as cubecl;
use cubecl_core::prelude::*;

/// Lanes in a plane. CubeCL's own `PLANE_DIM` is a run-time value.
pub const PLANE: u32 = 32;

/// Where an access goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Space {
    Global,
    /// Global memory that other blocks write while the kernel runs. Accesses go past L1.
    Volatile,
    /// Global memory that is touched once, and so is not kept in L1.
    Passing,
    Shared,
}

impl Space {
    fn qualifier(self) -> &'static str {
        match self {
            Self::Global => "global",
            Self::Volatile => "volatile.global",
            Self::Passing => "global.L1::no_allocate",
            Self::Shared => "shared",
        }
    }

    /// Atomics are never cached, and take no `volatile`.
    fn state_space(self) -> &'static str {
        self.qualifier().trim_start_matches("volatile.")
    }
}

/// The PTX type of a scalar or vector, such as `b32` or `v4.b32`.
fn bits_type(scalar_bytes: usize, lanes: usize) -> String {
    match lanes {
        1 => format!("b{}", scalar_bytes * 8),
        _ => format!("v{lanes}.b{}", scalar_bytes * 8),
    }
}

/// Whether the target is `sm_{least}` or later.
#[cube]
fn targets(#[comptime] least: u32) -> comptime_type!(bool) {
    let device = cubecl::frontend::comptime::device_properties().comptime();
    comptime![device.identity.fingerprint.parse::<u32>().is_ok_and(|architecture| architecture >= least)]
}

/// Pass every `gpu_asm!` input through this. CubeCL 0.11 silently passes the *address* of
/// anything it holds in a variable: a `let mut`, or the result of an `if` or an asm.
#[cube]
pub fn by_value<T: CubePrimitive>(x: T) -> T {
    intrinsic!(|scope| x.read_value(scope).into())
}

/// Goes before a kernel's source, for [`shared_memory`]. NVRTC drops a symbol that only PTX mentions.
pub const PREAMBLE: &str = "extern __shared__ __align__(16) char losshead_shared[];
__global__ void mention(char** address) { *address = losshead_shared; }
";

/// The start of the block's shared memory. The launch says how much there is. CubeCL's `Shared`
/// would not do: each mention of it is another allocation.
#[cube]
pub fn shared_memory() -> u64 {
    let address: u32;
    gpu_asm!("mov.u32 {address}, losshead_shared;", address = out(_) address, options(pure, nomem));
    address as u64
}

/// Loads a scalar, or a vector of at most 16 bytes.
#[cube]
pub fn load<T: CubePrimitive>(address: u64, #[comptime] space: Space) -> T {
    let qualifier = comptime![space.qualifier()];
    let (bytes, lanes) = (T::Scalar::size().comptime(), T::vector_size().comptime());
    let bits = comptime![bits_type(bytes, lanes)];
    let value: T;
    gpu_asm!(
        "ld.{qualifier}.{bits} {value}, [{address}];",
        value = out(_) value,
        address = in(_) by_value::<u64>(address)
    );
    value
}

/// Stores a scalar, or a vector of at most 16 bytes.
#[cube]
pub fn store<T: CubePrimitive>(address: u64, value: T, #[comptime] space: Space) {
    let qualifier = comptime![space.qualifier()];
    let (bytes, lanes) = (T::Scalar::size().comptime(), T::vector_size().comptime());
    let bits = comptime![bits_type(bytes, lanes)];
    gpu_asm!(
        "st.{qualifier}.{bits} [{address}], {value};",
        address = in(_) by_value::<u64>(address),
        value = in(_) by_value::<T>(value)
    );
}

/// Starts to fetch the global memory round an address into L2.
#[cube]
pub fn prefetch(address: u64) {
    gpu_asm!("prefetch.global.L2 [{address}];", address = in(_) by_value::<u64>(address));
}

/// Loads a byte of global memory, into the low bits. PTX has no registers of that size.
#[cube]
pub fn load_byte(address: u64) -> u32 {
    let value: u32;
    gpu_asm!("ld.global.s8 {value}, [{address}];", value = out(_) value, address = in(_) by_value::<u64>(address));
    value
}

/// Stores the low byte of `value` in global memory.
#[cube]
pub fn store_byte(address: u64, value: u32) {
    gpu_asm!(
        "st.global.s8 [{address}], {value};",
        address = in(_) by_value::<u64>(address),
        value = in(_) by_value::<u32>(value)
    );
}

/// Adds to a 32-bit or 64-bit integer atomically.
#[cube]
pub fn atomic_add<T: Int>(address: u64, value: T, #[comptime] space: Space) {
    let qualifier = comptime![space.state_space()];
    let bits = comptime![size_of::<T>() * 8];
    gpu_asm!(
        "red.{qualifier}.add.u{bits} [{address}], {value};",
        address = in(_) by_value::<u64>(address),
        value = in(_) by_value::<T>(value)
    );
}

/// Updates a word atomically with a PTX operation such as `add.u32`, and returns what it held.
#[cube]
pub fn fetch_update(address: u64, #[comptime] operation: &'static str, operand: u32, #[comptime] space: Space) -> u32 {
    let qualifier = comptime![space.state_space()];
    let old: u32;
    gpu_asm!(
        "atom.{qualifier}.{operation} {old}, [{address}], {operand};",
        old = out(_) old,
        address = in(_) by_value::<u64>(address),
        operand = in(_) by_value::<u32>(operand)
    );
    old
}

/// Orders this unit's earlier and later accesses, as every other unit of the GPU sees them.
#[cube]
pub fn fence_gpu() {
    gpu_asm!("fence.acq_rel.gpu;");
}

/// Makes this unit's earlier stores visible to the host before its later ones.
#[cube]
pub fn fence_system() {
    gpu_asm!("fence.acq_rel.sys;");
}

/// A barrier for this many units, in whole planes, wherever in the code each of them is.
#[cube]
pub fn sync_units(units: u32) {
    gpu_asm!("barrier.sync 1, {units};", units = in(_) by_value::<u32>(units));
}

/// Lets the next kernel start, if it was launched to start early, once every cube has got here.
#[cube]
pub fn admit_next_kernel() {
    if targets(90u32) {
        gpu_asm!("griddepcontrol.launch_dependents;");
    }
}

/// In a kernel that starts early, waits until the one before has ended and its stores are visible.
#[cube]
pub fn await_previous_kernel() {
    if targets(90u32) {
        gpu_asm!("griddepcontrol.wait;");
    }
}

/// 2^x in one instruction, within 2 ULP. Results below 2^-126 are zero.
#[cube]
pub fn exp2_approx(x: f32) -> f32 {
    let y: f32;
    gpu_asm!("ex2.approx.ftz.f32 {y}, {x};", y = out(_) y, x = in(_) by_value::<f32>(x), options(pure, nomem));
    y
}

/// `x * factor + addend`, clamped to [0, 1]. Subnormal numbers are kept.
#[cube]
pub fn fma_saturating(x: f32, factor: f32, addend: f32) -> f32 {
    let y: f32;
    gpu_asm!(
        "fma.rn.sat.f32 {y}, {x}, {factor}, {addend};",
        y = out(_) y,
        x = in(_) by_value::<f32>(x),
        factor = in(_) by_value::<f32>(factor),
        addend = in(_) by_value::<f32>(addend),
        options(pure, nomem)
    );
    y
}

/// The greater of `a` and `b` if `condition` holds, else `a`. Written as a `select`, it takes one instruction more.
#[cube]
pub fn max_if<F: Float>(a: F, b: F, condition: bool) -> F {
    let bits = comptime![size_of::<F>() * 8];
    let result: F;
    gpu_asm!(
        "{{ .reg .pred holds; setp.ne.u32 holds, {condition}, 0; .reg .f{bits} greater; mov.f{bits} greater, {a}; @holds max.f{bits} greater, greater, {b}; mov.f{bits} {result}, greater; }}",
        result = out(_) result,
        condition = in(_) by_value::<u32>(u32::cast_from(condition)),
        a = in(_) by_value::<F>(a),
        b = in(_) by_value::<F>(b),
        options(pure, nomem)
    );
    result
}

/// `sum + addend` if `a < b`, else `sum`. Written as a `select`, it takes one instruction more.
#[cube]
pub fn add_if_below<F: Float>(sum: u32, addend: u32, a: F, b: F) -> u32 {
    let bits = comptime![size_of::<F>() * 8];
    let result: u32;
    gpu_asm!(
        "{{ .reg .pred below; setp.lt.f{bits} below, {a}, {b}; mov.u32 {result}, {sum}; @below add.u32 {result}, {sum}, {addend}; }}",
        result = out(_) result,
        a = in(_) by_value::<F>(a),
        b = in(_) by_value::<F>(b),
        sum = in(_) by_value::<u32>(sum),
        addend = in(_) by_value::<u32>(addend),
        options(pure, nomem)
    );
    result
}

/// Widens the bits of an f16.
#[cube]
pub fn widen_f16(bits: u16) -> f32 {
    let y: f32;
    gpu_asm!("cvt.f32.f16 {y}, {x};", y = out(_) y, x = in(_) by_value::<u16>(bits), options(pure, nomem));
    y
}

/// Rounds two floats to f16 or bf16, and packs their bits into one word.
#[cube]
pub fn narrow_pair(low: f32, high: f32, #[comptime] brain: bool) -> u32 {
    if targets(80u32) {
        let format = comptime![if brain { "bf16x2" } else { "f16x2" }];
        let pair: u32;
        gpu_asm!(
            "cvt.rn.{format}.f32 {pair}, {high}, {low};",
            pair = out(_) pair,
            high = in(_) by_value::<f32>(high),
            low = in(_) by_value::<f32>(low),
            options(pure, nomem)
        );
        pair
    } else {
        narrow_on_turing(low, brain) | (narrow_on_turing(high, brain) << 16)
    }
}

/// Rounds two floats to E4M3 or E5M2, saturating, and packs their bits into half a word. It needs sm_89.
#[cube]
pub fn narrow_pair_to_fp8(low: f32, high: f32, #[comptime] e5m2: bool) -> u32 {
    let format = comptime![if e5m2 { "e5m2x2" } else { "e4m3x2" }];
    let pair: u16;
    gpu_asm!(
        "cvt.rn.satfinite.{format}.f32 {pair}, {high}, {low};",
        pair = out(_) pair,
        high = in(_) by_value::<f32>(high),
        low = in(_) by_value::<f32>(low),
        options(pure, nomem)
    );
    pair as u32
}

#[cube]
fn narrow_on_turing(x: f32, #[comptime] brain: bool) -> u32 {
    if brain {
        // Nearest, ties to even. The carry would turn a NaN into something else.
        let bits = u32::reinterpret(x);
        let is_nan = (bits & 0x7fff_ffff) > 0x7f80_0000;
        select(is_nan, 0x7fffu32, (bits + 0x7fff + ((bits >> 16) & 1)) >> 16)
    } else {
        let y: u16;
        gpu_asm!("cvt.rn.f16.f32 {y}, {x};", y = out(_) y, x = in(_) by_value::<f32>(x), options(pure, nomem));
        y as u32
    }
}

/// Which lane a shuffle reads from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Lane {
    /// The one with this number.
    At,
    /// This many lower, or its own if there is none.
    Below,
    /// This many higher, or its own if there is none.
    Above,
    /// The one whose number differs in these bits.
    Xor,
}

/// A 32-bit or 64-bit value from another lane. CubeCL's shuffles ask for the active mask each
/// time, which costs three more instructions.
#[cube]
pub fn shuffle<T: Numeric>(x: T, #[comptime] lane: Lane, operand: u32) -> T {
    if comptime![size_of::<T>() == 8] {
        let bits = u64::reinterpret(x);
        let low = shuffle_word(bits as u32, lane, operand);
        let high = shuffle_word((bits >> 32) as u32, lane, operand);
        T::reinterpret(((high as u64) << 32) | low as u64)
    } else {
        T::reinterpret(shuffle_word(u32::reinterpret(x), lane, operand))
    }
}

#[cube]
fn shuffle_word(x: u32, #[comptime] lane: Lane, operand: u32) -> u32 {
    let (mode, clamp) = comptime![match lane {
        Lane::At => ("idx", 31),
        Lane::Below => ("up", 0),
        Lane::Above => ("down", 31),
        Lane::Xor => ("bfly", 31),
    }];
    let y: u32;
    // Not `pure`: a shuffle must not be moved into a branch.
    gpu_asm!(
        "shfl.sync.{mode}.b32 {y}, {x}, {operand}, {clamp}, -1;",
        y = out(_) y,
        x = in(_) by_value::<u32>(x),
        operand = in(_) by_value::<u32>(operand),
        options(nomem)
    );
    y
}
