//! Imports a PyTorch checkpoint of the published network.

use std::path::Path;

use pytorch_reader::{DType, PytorchReader};
use safetensors::Dtype;

use super::architecture::{self, ChannelWidths};
use crate::error::{Classify, ErrorKind, Mismatch, Result, bail};
use crate::nn::Network;
use crate::nn::tensor_file::{check_shape, decode_floats};

/// Reads the checkpoint at `path`, with the channel counts that its tensors have.
pub fn read_checkpoint(path: &Path) -> Result<Network> {
    let reader = PytorchReader::new(path)
        .or_kind(ErrorKind::InvalidModel, || "the file is neither a safetensors file nor a PyTorch checkpoint")?;
    let get_tensor = |key: &str| {
        reader.get(key).or_kind(ErrorKind::InvalidModel, || format!("not a CrAI checkpoint: tensor `{key}` is missing"))
    };
    let count_channels = |layer: &str| {
        let key = get_checkpoint_key(layer, "bias");
        match get_tensor(&key)?.shape() {
            &[channel_count] => Ok(channel_count),
            shape => bail!(InvalidModel, Mismatch::new(format!("the rank of tensor `{key}`"), 1, shape.len())),
        }
    };
    let layers = architecture::build_published(ChannelWidths {
        levels: [
            count_channels("level0.0")?,
            count_channels("level1.0")?,
            count_channels("level2.0")?,
            count_channels("level3.0")?,
        ],
        up: count_channels("up")?,
        merge: count_channels("merge.0")?,
        last: count_channels("last.0")?,
    });
    Network::new(layers, |layer, role, shape| {
        let key = get_checkpoint_key(layer, role);
        let tensor = get_tensor(&key)?;
        // PyTorch stores a transposed convolution with the input channel as its first axis.
        let is_transposed = (layer, role) == ("up", "weight");
        let mut stored_shape = shape.to_vec();
        if is_transposed {
            stored_shape.swap(0, 1);
        }
        check_shape(&key, &stored_shape, tensor.shape())?;
        let dtype = match tensor.dtype() {
            DType::F32 => Dtype::F32,
            DType::F16 => Dtype::F16,
            DType::BF16 => Dtype::BF16,
            other => bail!(
                InvalidModel,
                Mismatch::new(format!("the type of tensor `{key}`"), "F32, F16 or BF16", format!("{other:?}"))
            ),
        };
        let mut values =
            decode_floats(dtype, &tensor.read().or_kind(ErrorKind::InvalidModel, || format!("tensor `{key}`"))?)?;
        if is_transposed {
            let (kernels, _) = values.as_chunks::<27>();
            let swapped = (0..shape[0]).flat_map(|output_channel| kernels[output_channel..].iter().step_by(shape[0]));
            values = swapped.copied().collect::<Vec<_>>().into_flattened();
        }
        Ok(values)
    })
}

/// Returns the checkpoint's key for the tensor `role` of `layer`.
fn get_checkpoint_key(layer: &str, role: &str) -> String {
    let Some((block, index)) = layer.split_once('.') else {
        let module = if layer == "up" { "decoder.module_dict.deconv_2.conv3d_transpose" } else { "final_conv" };
        return format!("{module}.{role}");
    };
    let block = match (block, block.strip_prefix("level")) {
        (_, Some(level)) => format!("encoder.module_dict.block_{level}"),
        ("merge", _) => "decoder.module_dict.block_2".into(),
        _ => "decoder.module_dict.final_conv".into(),
    };
    let (module, parameter) = match role {
        "gain" => ("bn", "weight"),
        "shift" => ("bn", "bias"),
        "slope" => ("prelu", "weight"),
        _ => ("conv", role),
    };
    format!("{block}.module_dict.{module}_{index}.{parameter}")
}
