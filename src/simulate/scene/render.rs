//! Renders a scene with 2 Å voxels, under random imaging and post-processing conditions.

use nalgebra::Vector3;
use rand::prelude::*;

use super::envelope::{ATOMS_PER_VOXEL, Envelope};
use super::filter::SceneFilter;
use super::fragment::Assembly;
use super::frame::Frame;
use super::molecule::BEAD_STRIDE;
use super::parameters::SceneParameters;
use super::random::{draw_direction, draw_log_uniform};
use crate::geometry::{Volume, compute_offset};
use crate::map::GRID_SPACING_ANGSTROM;
use crate::numeric::fft::Complex32;
use crate::simulate::fourier::VolumePair;
use crate::simulate::label::{CONTENTS_CELL_SIZE, Label, LabeledMap, SceneConditions, SceneLayout};
use crate::simulate::render::get_scattering_factor;
use crate::structure::Element;

/// The atoms of a run of [`BEAD_STRIDE`] lie within this many voxels of its first atom.
const RUN_RADIUS_VOXELS: f32 = 5.0;

pub fn render_scene(
    scene: &Assembly,
    layout: SceneLayout,
    frame: &Frame,
    parameters: &SceneParameters,
    rng: &mut SmallRng,
) -> LabeledMap {
    let max_b_factor = scene.fragments.iter().map(|fragment| fragment.disorder.b_factor).fold(0.0, f32::max);
    let is_overfitted = parameters.draw_extreme(if layout == SceneLayout::Symmetric { 0.6 } else { 0.04 }, rng);
    let filter = SceneFilter::draw(parameters, max_b_factor, is_overfitted, rng);
    let padded_frame = frame.include_padding();
    let mut density = VolumePair::zeros(padded_frame.shape);
    if parameters.is_negative_stain {
        add_stain_exclusion(&mut density, scene, &padded_frame, rng);
    } else {
        add_atoms(&mut density, scene, &padded_frame, parameters.resolution, filter.blurred_b_factor, rng);
    }
    let has_solvent = layout != SceneLayout::Lattice;
    if has_solvent && rng.random_bool(0.25) {
        add_micelle(&mut density, scene, &padded_frame, rng);
    }
    let compute_gains = |xs: &[f32], y, z, gains: &mut _| filter.compute_row_gains(xs, y, z, gains);
    let mut filtered = density.filter_with_noise(filter.max_frequency, compute_gains, rng);

    // Noise and thresholds scale with the weakest molecules, whether or not these are antibodies.
    let visibility = parameters.weak_occupancy.map_or(1.0, |occupancy| (occupancy / 0.55).min(1.0));
    let (min_noise, max_noise) = match (is_overfitted, filter.is_low_passed) {
        (true, _) => (0.06, 0.25),
        (_, true) => (0.002, 0.03),
        _ if parameters.is_fab_only() => (0.008, 0.12),
        _ => (0.012, 0.2),
    };
    let noise_fraction = visibility * draw_log_uniform(rng, min_noise, max_noise);
    let (noise_scale, peak) = compute_noise_scale(&filtered, noise_fraction);
    if is_overfitted && has_solvent {
        // Refinement within a mask amplifies the noise only inside the particle.
        let (envelope, solvent_gain) = (Envelope::from_beads(scene, &padded_frame, 6), rng.random_range(0.1..0.7));
        for_each_voxel(&mut filtered.values, &envelope, &padded_frame, |value, protein| {
            value.im *= (solvent_gain + 5.0 * protein).min(1.0);
        });
    }
    let mut volume = crop_and_add_noise(&filtered, frame, noise_scale);
    if !has_solvent && rng.random_bool(0.7) {
        // A crystallographic map has no zero-frequency term.
        let mean = volume.data.iter().map(|&value| f64::from(value)).sum::<f64>() / volume.data.len() as f64;
        volume.data.iter_mut().for_each(|value| *value -= mean as f32);
    }
    if has_solvent && rng.random_bool(0.4) {
        let envelope =
            Envelope::from_beads(scene, frame, rng.random_range(3..=6) + 2 * usize::from(parameters.is_fab_only()));
        let gain = draw_log_uniform(rng, 5.0, 100.0);
        for_each_voxel(&mut volume.data, &envelope, frame, |value, protein| *value *= (protein * gain).min(1.0));
    }
    if rng.random_bool(0.25) {
        let has_conformers = scene.fragments.iter().any(|fragment| fragment.population < 1.0);
        let blur_visibility = if max_b_factor > 250.0 || has_conformers { 0.5 } else { 1.0 };
        let level = peak * visibility * blur_visibility * rng.random_range(-0.1..0.25_f32).max(0.0);
        volume.data.iter_mut().for_each(|value| *value = if *value < level { 0.0 } else { *value });
    }

    let to_frame = |mut label: Label| {
        label.pose.translation.vector = frame.to_voxels(label.get_centre()) * GRID_SPACING_ANGSTROM;
        label
    };
    let conditions = SceneConditions {
        resolution: parameters.resolution,
        is_negative_stain: parameters.is_negative_stain,
        layout,
        antibodies: scene.antibodies.iter().map(|&(_, conditions)| conditions).collect(),
    };
    LabeledMap {
        volume,
        antibodies: scene.antibodies.iter().map(|&(label, _)| to_frame(label)).collect(),
        contents: Some(compute_contents(scene, frame)),
        conditions: Some(conditions),
    }
}

/// Splats each atom as a mixture of a sharp component and one with `blurred_b_factor`.
fn add_atoms(
    density: &mut VolumePair,
    scene: &Assembly,
    frame: &Frame,
    resolution: f32,
    blurred_b_factor: f32,
    rng: &mut SmallRng,
) {
    // Charge and radiation damage change the scattering, and deposited B factors are unreliable.
    let elements = [Element::Carbon, Element::Nitrogen, Element::Oxygen, Element::Other];
    let element_weights = elements.map(|element| get_scattering_factor(element) * rng.random_range(0.8..1.2));
    let side_chain_weights = [1.0, rng.random_range(0.65..1.2_f32).min(1.0)];
    let deposited_b_scale = rng.random_range(-0.7..2.0_f32).max(0.0);
    // The mixture approximates an atom's attenuation at the frequency where this B factor gives 1/e.
    let reference_b_factor = 4.0 * (1.5 * resolution.max(4.0)).powi(2);
    let fraction_scale = 1.0 + reference_b_factor / blurred_b_factor;

    let ([nx, ny, _], limits) = (frame.shape, frame.shape.map(|length| (length - 1) as f32));
    let is_within = |position: &Vector3<f32>, margin: f32| {
        (0..3).fold(true, |all, axis| all & (position[axis] >= -margin) & (position[axis] < limits[axis] + margin))
    };
    for fragment in &scene.fragments {
        let (to_voxels, disorder) = (frame.compose(&fragment.pose), fragment.disorder);
        let (gradient, origin) = (disorder.gradient.cast::<f32>(), disorder.origin.cast::<f32>());
        let weights = element_weights.map(|weight| weight * disorder.occupancy * fragment.amplitude);
        let runs =
            fragment.atoms.chunks(BEAD_STRIDE).filter(|run| is_within(&to_voxels(&run[0].position), RUN_RADIUS_VOXELS));
        for atom in runs.flatten() {
            let position = to_voxels(&atom.position);
            if !is_within(&position, 0.0) {
                continue;
            }
            let b_factor = disorder.b_factor
                + gradient.dot(&(atom.position - origin)).max(0.0)
                + deposited_b_scale * f32::from(atom.b_factor);
            let blurred_fraction = (fraction_scale * b_factor / (b_factor + reference_b_factor)).min(1.0);
            let weight = weights[atom.element as usize] * side_chain_weights[usize::from(atom.is_side_chain)];
            let components = Complex32::new(1.0 - blurred_fraction, blurred_fraction) * weight;

            // Trilinear splatting in f32, with the two neighbours along x as one vector.
            let [x, y, z] = [0, 1, 2].map(|axis| position[axis] as i32);
            let [fx, fy, fz] = [position.x - x as f32, position.y - y as f32, position.z - z as f32];
            let pair = [components * (1.0 - fx), components * fx];
            let first = compute_offset(frame.shape, [x as usize, y as usize, z as usize]);
            let row_weights = [(1.0 - fy) * (1.0 - fz), fy * (1.0 - fz), (1.0 - fy) * fz, fy * fz];
            for (row_offset, row_weight) in [0, nx, nx * ny, nx * ny + nx].into_iter().zip(row_weights) {
                let values = &mut density.values[first + row_offset..][..2];
                (values[0], values[1]) = (values[0] + pair[0] * row_weight, values[1] + pair[1] * row_weight);
            }
        }
    }
}

/// Adds the flat envelope from which the molecules exclude stain, which has no internal detail.
fn add_stain_exclusion(density: &mut VolumePair, scene: &Assembly, frame: &Frame, rng: &mut SmallRng) {
    let envelope =
        Envelope::from_stain_exclusion(scene, frame, rng.random_range(2..=3), draw_log_uniform(rng, 0.1, 0.8));
    for_each_voxel(&mut density.values, &envelope, frame, |value, protein| value.re += ATOMS_PER_VOXEL * protein);
}

/// Adds an oblate shell of detergent near the scene's origin to the blurred component, where there is no protein.
fn add_micelle(density: &mut VolumePair, scene: &Assembly, frame: &Frame, rng: &mut SmallRng) {
    let (axis, distance) = (draw_direction(rng), rng.random_range(35.0..70.0));
    let centre: Vector3<f32> =
        frame.to_voxels((distance * (axis + 0.7 * draw_direction(rng)).normalize()).into()).cast();
    // These lengths are in voxels.
    let (radius, half_height) = (rng.random_range(18.0..36.0_f32), rng.random_range(10.0..14.0_f32));
    let (radial_factor, axial_factor) = (radius.powi(-2), half_height.powi(-2) - radius.powi(-2));
    let (shell_density, core_fraction) =
        (ATOMS_PER_VOXEL * rng.random_range(0.2..0.8), rng.random_range(-0.4..0.5_f32));
    let (axis, envelope, mut buffer) = (axis.cast::<f32>(), Envelope::from_beads(scene, frame, 3), Vec::new());
    for (row_index, row) in density.values.chunks_mut(frame.shape[0]).enumerate() {
        let (y, z) = (row_index % frame.shape[1], row_index / frame.shape[1]);
        let (dy, dz) = (y as f32 - centre.y, z as f32 - centre.z);
        if dy * dy + dz * dz > 1.3 * radius * radius {
            continue;
        }
        for (x, (value, protein)) in row.iter_mut().zip(envelope.interpolate_row(y, z, &mut buffer)).enumerate() {
            let dx = x as f32 - centre.x;
            let height = dx * axis.x + dy * axis.y + dz * axis.z;
            // This is 1 on the ellipsoid.
            let level = radial_factor * (dx * dx + dy * dy + dz * dz) + axial_factor * height * height;
            let shell = (1.0 - ((level - 0.9) / 0.4).powi(2)).max(0.0).powi(2);
            let profile = if level < 0.9 { shell + core_fraction * (1.0 - shell) } else { shell };
            value.im += shell_density * profile * (1.0 - 2.0 * protein).max(0.0);
        }
    }
}

/// Calls `update` with each of the `values` of `frame` and the `envelope` at its voxel.
fn for_each_voxel<T>(values: &mut [T], envelope: &Envelope, frame: &Frame, update: impl Fn(&mut T, f32)) {
    let ([nx, ny, _], mut buffer) = (frame.shape, Vec::new());
    for (row_index, row) in values.chunks_mut(nx).enumerate() {
        let envelope_row = envelope.interpolate_row(row_index % ny, row_index / ny, &mut buffer);
        row.iter_mut().zip(envelope_row).for_each(|(value, protein)| update(value, protein));
    }
}

/// Returns the factor that makes the standard deviation of the noise `fraction` of the peak signal, and that peak.
fn compute_noise_scale(signal_and_noise: &VolumePair, fraction: f32) -> (f32, f32) {
    // Separate accumulators for the positions in a row let the loop vectorise. Every fifth row is a sufficient sample.
    let row_length = signal_and_noise.shape[0];
    let (mut peaks, mut squares) = (vec![f32::MIN_POSITIVE; row_length], vec![0.0; row_length]);
    let rows = signal_and_noise.values.chunks(row_length).step_by(5);
    let value_count = rows.len() * row_length;
    for row in rows {
        for ((value, peak), square) in row.iter().zip(&mut peaks).zip(&mut squares) {
            *peak = if value.re > *peak { value.re } else { *peak };
            *square += value.im * value.im;
        }
    }
    let peak = peaks.into_iter().fold(0.0, f32::max);
    (fraction * peak / (squares.iter().sum::<f32>() / value_count as f32).sqrt(), peak)
}

/// Returns the voxels of `frame` without its padding, as the sum of the signal and `noise_scale` times the noise.
fn crop_and_add_noise(signal_and_noise: &VolumePair, frame: &Frame, noise_scale: f32) -> Volume {
    let [nx, ny, nz] = frame.shape;
    let mut data = Vec::with_capacity(nx * ny * nz);
    for row in 0..ny * nz {
        let start = compute_offset(signal_and_noise.shape, [0, row % ny, row / ny].map(|index| index + frame.padding));
        data.extend(signal_and_noise.values[start..][..nx].iter().map(|value| value.re + noise_scale * value.im));
    }
    Volume { size: frame.shape, data }
}

/// Returns the fraction of each cell that the atoms of each contents channel fill.
fn compute_contents(scene: &Assembly, frame: &Frame) -> [Volume; 3] {
    let shape = frame.shape.map(|length| length / CONTENTS_CELL_SIZE);
    let mut grids = [(); 3].map(|()| Volume::zeros(shape));
    for fragment in &scene.fragments {
        let Some(channel) = fragment.contents_channel else { continue };
        // The conformers of one antibody together need no more atoms than a rigid one.
        let (to_voxels, stride) = (frame.compose(&fragment.pose), fragment.population.recip() as usize);
        let atom_fraction = 1.0 / (ATOMS_PER_VOXEL * CONTENTS_CELL_SIZE.pow(3) as f32);
        for atom in fragment.atoms.iter().step_by(stride) {
            let cell = to_voxels(&atom.position).add_scalar(0.5) / CONTENTS_CELL_SIZE as f32;
            if (0..3).all(|axis| cell[axis] >= 0.0 && cell[axis] < shape[axis] as f32) {
                let fraction =
                    &mut grids[channel].data[compute_offset(shape, [0, 1, 2].map(|axis| cell[axis] as u32 as usize))];
                *fraction = (*fraction + atom_fraction).min(1.0);
            }
        }
    }
    grids
}
