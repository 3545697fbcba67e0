//! Float arrays in `.npy` and `.safetensors` files.

use crate::elements::Elements;
use crate::files;
use anyhow::{Context, Result, bail, ensure};
use losshead::{DType, Element, f16};
use npyz::{NpyFile, NpyHeader, Order, TypeChar, WriterBuilder};
use safetensors::{Dtype, SafeTensors, tensor::TensorView};
use std::path::Path;

const SAFETENSORS_TYPES: [(Dtype, DType); 4] =
    [(Dtype::F16, DType::F16), (Dtype::BF16, DType::Bf16), (Dtype::F32, DType::F32), (Dtype::F64, DType::F64)];

/// In row-major order.
pub struct Array {
    pub shape: Vec<usize>,
    pub elements: Elements,
}

#[derive(Clone, Copy)]
pub enum Format {
    Npy,
    Safetensors,
}

impl Format {
    pub fn of(path: &Path) -> Result<Self> {
        match path.extension().unwrap_or_default().to_ascii_lowercase().to_str() {
            Some("npy") => Ok(Self::Npy),
            Some("safetensors") => Ok(Self::Safetensors),
            _ => bail!("{} must end in .npy or .safetensors", path.display()),
        }
    }
}

impl Array {
    /// `name` picks one of several tensors.
    pub fn read(path: &Path, name: Option<&str>) -> Result<Self> {
        let (format, bytes) = (Format::of(path)?, files::read(path, files::ARRAY_LIMIT)?);
        let array = match format {
            Format::Npy => from_npy(&bytes),
            Format::Safetensors => from_safetensors(&bytes, name),
        };
        array.with_context(|| format!("cannot read {}", path.display()))
    }

    /// NumPy has no bf16, so there it is widened to f32.
    pub fn write(&self, path: &Path, name: &str) -> Result<()> {
        let Self { shape, elements } = self;
        let bytes = match (Format::of(path)?, elements.dtype) {
            (Format::Npy, DType::F16) => to_npy::<f16>(shape, elements)?,
            (Format::Npy, DType::F64) => to_npy::<f64>(shape, elements)?,
            (Format::Npy, _) => to_npy::<f32>(shape, &elements.converted(DType::F32))?,
            (Format::Safetensors, dtype) => {
                let (theirs, _) =
                    SAFETENSORS_TYPES.into_iter().find(|&(_, ours)| ours == dtype).context("not a float")?;
                safetensors::serialize([(name, TensorView::new(theirs, shape.clone(), elements.as_slice())?)], None)?
            }
        };
        files::write(path, &bytes)
    }
}

fn from_npy(mut bytes: &[u8]) -> Result<Array> {
    let header = NpyHeader::from_reader(&mut bytes).context("it is not a whole .npy file")?;
    let size = match header.dtype() {
        npyz::DType::Plain(plain) if plain.type_char() == TypeChar::Float && plain.size_field() <= 8 => {
            plain.size_field()
        }
        other => bail!("its type is {}, expected float16, float32 or float64", other.descr()),
    };
    let needed = header.shape().iter().copied().fold(size, u64::saturating_mul);
    ensure!(
        needed == bytes.len() as u64,
        "its shape {:?} needs {needed} bytes, but it has {}",
        header.shape(),
        bytes.len()
    );
    let shape: Vec<_> = header.shape().iter().map(|&size| size as usize).collect();
    let (strides, order) = (header.strides().to_vec(), header.order());
    let file = NpyFile::with_header(header, bytes);
    let stored = match size {
        2 => Elements::new(&file.into_vec::<f16>()?),
        4 => Elements::new(&file.into_vec::<f32>()?),
        _ => Elements::new(&file.into_vec::<f64>()?),
    };
    if order == Order::C {
        return Ok(Array { shape, elements: stored });
    }
    // A transposed array is saved in Fortran order.
    let place = |index: usize| {
        let axes = shape.iter().zip(&strides).rev();
        axes.fold((index, 0), |(rest, at), (size, &stride)| (rest / size, at + rest % size * stride as usize)).1
    };
    let elements = Elements::rounded(stored.dtype, (0..stored.len).map(|index| stored.get(place(index))));
    Ok(Array { shape, elements })
}

fn to_npy<T: Element + npyz::AutoSerialize>(shape: &[usize], elements: &Elements) -> Result<Vec<u8>> {
    let (mut bytes, shape) = (Vec::new(), shape.iter().map(|&size| size as u64).collect::<Vec<_>>());
    let mut writer = npyz::WriteOptions::<T>::new().default_dtype().shape(&shape).writer(&mut bytes).begin_nd()?;
    writer.extend(elements.as_slice().iter().copied())?;
    writer.finish()?;
    Ok(bytes)
}

fn from_safetensors(bytes: &[u8], name: Option<&str>) -> Result<Array> {
    let file = SafeTensors::deserialize(bytes).context("it is not a whole .safetensors file")?;
    let mut names = file.names();
    names.sort_unstable();
    let name = name.or(if names.len() == 1 { Some(names[0]) } else { None });
    let Some(tensor) = name.and_then(|name| file.tensor(name).ok()) else {
        bail!("it holds the tensors {names:?}: choose one with --tensor");
    };
    let Some((_, dtype)) = SAFETENSORS_TYPES.into_iter().find(|&(theirs, _)| theirs == tensor.dtype()) else {
        bail!("its type is {}, expected F16, BF16, F32 or F64", tensor.dtype());
    };
    Ok(Array { shape: tensor.shape().into(), elements: Elements::from_bytes(dtype, tensor.data()) })
}
