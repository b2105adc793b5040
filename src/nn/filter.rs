//! The kernel and shape of a convolution, from which a backend packs its weights.

use std::ops::Range;

use rayon::prelude::*;

use super::ConvolutionType;

pub struct Filter<'a> {
    pub convolution_type: ConvolutionType,
    /// Indexed by output channel, input channel, x, y and z, with z fastest.
    pub kernel: &'a [f32],
    pub output_channel_count: usize,
    /// The channel count of each input tensor.
    pub input_channel_counts: Vec<usize>,
    /// Whether the input is the network input.
    pub reads_network_input: bool,
}

impl Filter<'_> {
    pub fn count_input_channels(&self) -> usize {
        self.input_channel_counts.iter().sum()
    }

    pub fn shape(&self) -> Vec<usize> {
        [self.output_channel_count, self.count_input_channels()]
            .into_iter()
            .chain([self.convolution_type.kernel_size(); 3])
            .collect()
    }

    /// Splits the inputs into blocks of `width` channels, and returns each block's input index, block index and kernel
    /// channels. Each input starts a new block, so a block may have fewer than `width` channels.
    pub fn list_input_blocks(&self, width: usize) -> Vec<(usize, usize, Range<usize>)> {
        let mut blocks = Vec::new();
        let mut first = 0;
        for (input, channels) in self.input_channel_counts.iter().enumerate() {
            let end = first + channels;
            let starts = (first..end).step_by(width).enumerate();
            blocks.extend(starts.map(|(block, start)| (input, block, start..end.min(start + width))));
            first = end;
        }
        blocks
    }

    /// Calls `operation` with the adjoint convolution, which maps the output gradient to the gradient of `input`. The
    /// adjoint of a doubling layer expects the gradient summed over each 2×2×2 voxels.
    pub fn with_adjoint<R>(&self, input: usize, operation: impl FnOnce(&Filter) -> R) -> R {
        let form = match self.convolution_type {
            ConvolutionType::Plain => ConvolutionType::Plain,
            ConvolutionType::Strided => ConvolutionType::Transposed,
            ConvolutionType::Transposed => ConvolutionType::Strided,
            ConvolutionType::Pointwise | ConvolutionType::Doubling => ConvolutionType::Pointwise,
            ConvolutionType::Stem => unreachable!("a stem reads the network input, which has no gradient"),
        };
        let (taps, first, input_channel_count) = (
            form.kernel_size().pow(3),
            self.input_channel_counts[..input].iter().sum::<usize>(),
            self.count_input_channels(),
        );
        let mut kernel = vec![0.0; self.input_channel_counts[input] * self.output_channel_count * taps];
        kernel.par_chunks_mut(self.output_channel_count * taps).enumerate().for_each(|(channel, row)| {
            for (output, destination) in row.chunks_mut(taps).enumerate() {
                destination
                    .copy_from_slice(&self.kernel[(output * input_channel_count + first + channel) * taps..][..taps]);
                if form == ConvolutionType::Plain {
                    destination.reverse();
                }
            }
        });
        operation(&Filter {
            convolution_type: form,
            kernel: &kernel,
            output_channel_count: self.input_channel_counts[input],
            input_channel_counts: vec![self.output_channel_count],
            reads_network_input: false,
        })
    }
}
