//! The properties of a scene that are drawn before its molecules, so that none of them predicts an antibody.

use rand::prelude::*;

use super::random::draw_log_uniform;

/// Beyond this resolution in Å, only a complete Fab is recognisable. A scene then has no VHH and no look-alike.
pub const FAB_ONLY_RESOLUTION: f32 = 13.0;
/// The resolution ranges in Å, with their probabilities.
const RESOLUTION_RANGES: [(f32, f32, f64); 4] =
    [(2.5, 4.5, 0.32), (4.5, 10.5, 0.39), (10.5, FAB_ONLY_RESOLUTION, 0.11), (FAB_ONLY_RESOLUTION, 22.0, 0.18)];
/// The fraction of the scenes beyond [`FAB_ONLY_RESOLUTION`] that are negatively stained.
const STAIN_FRACTION: f64 = 0.4;
/// The fraction of scenes that have molecules at low occupancy.
const WEAK_SCENE_FRACTION: f64 = 0.35;

#[derive(Clone, Copy, Debug)]
pub struct SceneParameters {
    /// In Å.
    pub resolution: f32,
    pub is_negative_stain: bool,
    /// The occupancy of the scene's weak molecules, if it has any.
    pub weak_occupancy: Option<f32>,
    /// Whether strong blur, swinging, large scale errors, missing cones and low-pass filtering may occur.
    pub has_extreme_conditions: bool,
}

impl SceneParameters {
    /// Draws the parameters of a training scene, beyond [`FAB_ONLY_RESOLUTION`] only if `allows_fab_only`.
    pub fn draw(allows_fab_only: bool, rng: &mut SmallRng) -> SceneParameters {
        let ranges = &RESOLUTION_RANGES[..RESOLUTION_RANGES.len() - usize::from(!allows_fab_only)];
        let &(low, high, _) = ranges.choose_weighted(rng, |range| range.2).expect("the weights are positive");
        let resolution = rng.random_range(low..high);
        // Without high-resolution detail, a very weak antibody cannot be recognised.
        let min_occupancy = if resolution < 10.5 { 0.12 } else { 0.3 };
        SceneParameters {
            resolution,
            is_negative_stain: resolution >= FAB_ONLY_RESOLUTION && rng.random_bool(STAIN_FRACTION),
            weak_occupancy: rng.random_bool(WEAK_SCENE_FRACTION).then(|| draw_log_uniform(rng, min_occupancy, 0.55)),
            has_extreme_conditions: true,
        }
    }

    /// Returns the parameters of an ordinary cryo-EM map at `resolution`.
    pub fn for_ordinary_map(resolution: f32) -> SceneParameters {
        SceneParameters { resolution, is_negative_stain: false, weak_occupancy: None, has_extreme_conditions: false }
    }

    pub fn is_fab_only(&self) -> bool {
        self.resolution >= FAB_ONLY_RESOLUTION
    }

    /// Returns true with `probability` if the scene may have extreme conditions.
    pub fn draw_extreme(&self, probability: f64, rng: &mut SmallRng) -> bool {
        self.has_extreme_conditions && rng.random_bool(probability)
    }
}
