//! Reads floating-point tensors from safetensors files.

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use safetensors::{Dtype, SafeTensors};

use crate::error::{Classify, Context, ErrorKind, Mismatch, Result, bail, ensure};

/// Returns the values of the tensor `name`, which must have `expected_shape`.
pub fn read_tensor(tensors: &SafeTensors, name: &str, expected_shape: &[usize]) -> Result<Vec<f32>> {
    let tensor =
        tensors.tensor(name).ok().or_kind(ErrorKind::InvalidModel, || format!("tensor `{name}` is missing"))?;
    check_shape(name, expected_shape, tensor.shape())?;
    decode_floats(tensor.dtype(), tensor.data()).with_context(|| format!("tensor `{name}`"))
}

/// Fails with a [`Mismatch`] unless the shapes are equal.
pub fn check_shape(name: &str, expected: &[usize], actual: &[usize]) -> Result<()> {
    ensure!(
        actual == expected,
        InvalidModel,
        Mismatch::new(format!("the shape of tensor `{name}`"), format!("{expected:?}"), format!("{actual:?}"))
    );
    Ok(())
}

/// Converts little-endian F32, F16 or BF16 values to `f32`.
pub fn decode_floats(dtype: Dtype, bytes: &[u8]) -> Result<Vec<f32>> {
    Ok(match dtype {
        Dtype::F32 => bytemuck::pod_collect_to_vec(bytes),
        Dtype::F16 => bytemuck::pod_collect_to_vec::<u8, f16>(bytes).to_f32_vec(),
        Dtype::BF16 => bytemuck::pod_collect_to_vec::<u8, bf16>(bytes).to_f32_vec(),
        other => bail!(InvalidModel, Mismatch::new("the element type", "F32, F16 or BF16", format!("{other:?}"))),
    })
}
