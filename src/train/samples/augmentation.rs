//! How samples are prepared and augmented for each network family.

use rand::prelude::*;

use crate::dataset::GridKernel;
use crate::model::Family;
use crate::nn::Input;
use crate::simulate::{SampleExtent, draw_log_uniform};

/// The input conventions and the random perturbations of one family.
pub(super) struct Augmentation {
    /// The resampling kernel of the grid that the network reads.
    pub kernel: GridKernel,
    /// Whether the solvent level is subtracted before normalisation.
    pub subtracts_solvent: bool,
    /// Whether the loss uses the contents of cells.
    pub keeps_contents: bool,
    /// The range of a random factor on the intensity scale, which is not uniform across a real map.
    gain_range: Option<[f32; 2]>,
    /// The largest number of voxels that are removed from each face of a full map.
    max_trim: Option<usize>,
}

impl Augmentation {
    pub fn for_family(family: Family) -> Augmentation {
        match family {
            Family::Compact => Augmentation {
                kernel: GridKernel::Lanczos,
                subtracts_solvent: true,
                keeps_contents: true,
                gain_range: Some([0.5, 1.75]),
                max_trim: None,
            },
            Family::Published => Augmentation {
                kernel: GridKernel::Trilinear,
                subtracts_solvent: false,
                keeps_contents: false,
                gain_range: None,
                max_trim: Some(3),
            },
        }
    }

    /// Perturbs the region and the intensity scale of `input`.
    pub fn apply(&self, input: &mut Input, extent: SampleExtent, rng: &mut SmallRng) {
        if let (SampleExtent::Whole, Some(max_trim)) = (extent, self.max_trim) {
            for (start, length) in input.start.iter_mut().zip(&mut input.size) {
                if *length > 8 * max_trim {
                    let [low, high] = [(); 2].map(|()| rng.random_range(0..=max_trim));
                    *start += low as isize;
                    *length -= low + high;
                }
            }
        }
        if let Some([low, high]) = self.gain_range {
            input.scale *= draw_log_uniform(rng, low, high);
        }
    }
}
