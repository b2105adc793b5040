//! Corrections and verdicts for altered copies of the simulated demo maps.

use std::path::Path;

use crai_batch::detect::{DetectOptions, DetectionResult, Verdict, VerdictReason};
use crai_batch::geometry::{Kind, Point, Vector, Volume, iter_indices};
use crai_batch::map::{MapOptions, Placement, read_map};
use crai_batch::numeric::fft::{Complex32, Spectrum};

use crate::search::create_default_detector;

/// It has a Fab and a nanobody.
const ANTIBODY_MAP: &str = "6zcz.mrc.gz";
const ANTIBODY_FREE_MAP: &str = "1avx.mrc.gz";

/// Returns a demo map with voxels of `voxel_size` Å, scaled to a maximum of 1.
fn read_demo_map(name: &str, voxel_size: f64) -> Volume {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("manifests/demo").join(name);
    let read = |voxel_size| read_map(&path, MapOptions { voxel_size, ..MapOptions::default() }).unwrap();
    normalize_peak(read(Some(read(None).header.voxel_size[0] * 2.0 / voxel_size)).lanczos.volume)
}

fn normalize_peak(mut volume: Volume) -> Volume {
    let peak = volume.data.iter().copied().fold(0.0, f32::max);
    volume.data.iter_mut().for_each(|value| *value /= peak);
    volume
}

/// `compute_gain` takes the frequency in 1/Å, for voxels of 2 Å. The result has a maximum of 1.
fn filter_volume(volume: &Volume, compute_gain: impl Fn(f32) -> f32) -> Volume {
    let mut spectrum = Spectrum::compute(volume.data.iter().map(Complex32::from).collect(), volume.size, 0.5);
    let frequencies = [0, 1, 2].map(|axis| spectrum.list_frequencies(axis));
    for (coefficient, index) in spectrum.coefficients.iter_mut().zip(iter_indices(volume.size)) {
        *coefficient *=
            compute_gain((0..3).map(|axis| frequencies[axis][index[axis]].powi(2)).sum::<f32>().sqrt() / 2.0);
    }
    normalize_peak(Volume { size: volume.size, data: spectrum.invert().iter().map(|value| value.re).collect() })
}

fn apply_low_pass(volume: &Volume, resolution: f32) -> Volume {
    filter_volume(volume, |frequency| 1.0 / (1.0 + (12.0 * (frequency * resolution - 1.0)).exp()))
}

fn crop_volume(volume: &Volume, start: [usize; 3], size: [usize; 3]) -> Volume {
    Volume::from_fn(size, |index| volume.get_value([0, 1, 2].map(|axis| start[axis] + index[axis])))
}

fn detect_antibodies(volume: &Volume, header_voxel_size: f64) -> DetectionResult {
    let placement = Placement::from_cubic_voxels(Point::origin(), header_voxel_size);
    create_default_detector().detect_volume(volume, &placement, &DetectOptions::default()).unwrap()
}

fn find_nanobody(result: &DetectionResult) -> Point {
    let nanobody = result.iter_detections().find(|detection| detection.kind == Kind::Vhh);
    nanobody.unwrap_or_else(|| panic!("no nanobody in {result:?}")).get_centre()
}

#[test]
fn voxel_sizes_between_the_trials_are_recovered_in_either_hand() {
    for (voxel_size, is_mirrored) in [(0.66, false), (1.14, true), (1.97, true), (2.5, false)] {
        let mut volume = read_demo_map(ANTIBODY_MAP, voxel_size);
        if is_mirrored {
            volume.mirror_x();
        }
        let result = detect_antibodies(&volume, 1.0);
        let relative_error = result.placement.voxel_size[0] / voxel_size - 1.0;
        assert!(result.verdict == Verdict::Positive && relative_error.abs() < 0.03, "{voxel_size} Å: {result:?}");
        assert_eq!(result.wrong_hand == Some(true), is_mirrored, "{voxel_size} Å");
    }
}

#[test]
fn default_voxel_size_is_uncertain_only_if_a_larger_one_would_hide_antibodies() {
    let sharp = read_demo_map(ANTIBODY_FREE_MAP, 2.0);
    assert_eq!(detect_antibodies(&sharp, 1.0).verdict, Verdict::Negative);
    let blurred = detect_antibodies(&apply_low_pass(&sharp, 14.0), 1.0);
    assert_eq!(blurred.verdict_reason, Some(VerdictReason::UnknownVoxelSize), "{blurred:?}");
}

#[test]
fn over_sharpened_map_gives_both_antibodies() {
    let compute_gain = |frequency: f32| (450.0 * frequency.min(1.0 / 4.5).powi(2) / 4.0).exp();
    let result = detect_antibodies(&filter_volume(&read_demo_map(ANTIBODY_MAP, 2.0), compute_gain), 2.0);
    assert_eq!(result.iter_detections().count(), 2, "{result:?}");
}

#[test]
fn antibody_that_touches_an_artefact_is_retained() {
    let mut volume = read_demo_map(ANTIBODY_MAP, 2.0);
    let clean = detect_antibodies(&volume, 2.0);
    let nanobody = find_nanobody(&clean);
    let box_centre = Point::from(volume.size.map(|length| length as f64));
    let blob_centre = nanobody + 30.0 * (nanobody - box_centre).normalize();
    for (value, index) in volume.data.iter_mut().zip(iter_indices(volume.size)) {
        let distance = (Point::from(index.map(|index| 2.0 * index as f64)) - blob_centre).norm() as f32;
        *value += 30.0 * (-0.5 * (distance / 7.0).powi(2)).exp();
    }
    let result = detect_antibodies(&volume, 2.0);
    assert!(result.artefact_removed && (find_nanobody(&result) - nanobody).norm() < 2.0, "{result:?}");
}

#[test]
fn map_that_cuts_through_its_antibody_is_not_negative() {
    let volume = read_demo_map(ANTIBODY_MAP, 2.0);
    let centre = find_nanobody(&detect_antibodies(&volume, 2.0)).coords / 2.0;
    for axis in 0..3 {
        // The nanobody's centre is 4 Å from one face, and the Fab is outside.
        let offset = Vector::from_fn(|other, _| if other == axis { 2.0 } else { 14.0 });
        let start: [usize; 3] = (centre - offset).map(|index| index.round() as usize).into();
        let size = [0, 1, 2].map(|axis| usize::min(28, volume.size[axis] - start[axis]));
        let result = detect_antibodies(&crop_volume(&volume, start, size), 2.0);
        assert_ne!(result.verdict, Verdict::Negative, "axis {axis}: {result:?}");
    }
}

#[test]
fn resolution_estimate_ignores_sharp_masks_and_crops() {
    let sharp = read_demo_map(ANTIBODY_FREE_MAP, 2.0);
    let estimate_resolution = |volume: &Volume| detect_antibodies(volume, 2.0).estimated_resolution.unwrap();
    for level in [0.2, 0.4] {
        let mut thresholded = apply_low_pass(&sharp, 18.0);
        thresholded.data.iter_mut().filter(|value| **value < level).for_each(|value| *value = 0.0);
        let resolution = estimate_resolution(&thresholded);
        assert!((11.0..23.0).contains(&resolution), "at level {level}: {resolution} Å");
    }
    let start = sharp.size.map(|length| length / 2 - 10);
    let resolution = estimate_resolution(&crop_volume(&apply_low_pass(&sharp, 7.0), start, [20; 3]));
    assert!(resolution < 10.0, "in a box that the particle fills: {resolution} Å");
}
