//! Least-squares superposition of paired points.

use nalgebra::{Matrix3, Rotation3};

use super::pose::{Point, Pose, Rotation, Vector};

/// A source point and its target.
pub type PointPair = (Point, Point);

/// Returns the proper rotation that is nearest to `matrix` in the Frobenius norm.
pub fn find_nearest_rotation(matrix: &Matrix3<f64>) -> Rotation {
    let svd = matrix.svd(true, true);
    let (mut u, v_t) = (svd.u.expect("U was requested"), svd.v_t.expect("Vᵀ was requested"));
    if (u * v_t).determinant() < 0.0 {
        u.column_mut(2).neg_mut();
    }
    Rotation::from_rotation_matrix(&Rotation3::from_matrix_unchecked(u * v_t))
}

/// Returns the transform that minimises the RMSD of `pairs` (Kabsch algorithm). `pairs` must not be empty.
pub fn superpose_pairs(pairs: &[PointPair]) -> Pose {
    let pair_count = pairs.len() as f64;
    let source_mean = pairs.iter().map(|pair| pair.0.coords).sum::<Vector>() / pair_count;
    let target_mean = pairs.iter().map(|pair| pair.1.coords).sum::<Vector>() / pair_count;
    let products =
        pairs.iter().map(|(source, target)| (target.coords - target_mean) * (source.coords - source_mean).transpose());
    let rotation = find_nearest_rotation(&products.sum());
    Pose::from_parts((target_mean - rotation * source_mean).into(), rotation)
}

/// Superposes `pairs`, iteratively rejecting those over twice the RMSD apart. Also returns the inliers' RMSD in Å.
pub fn superpose_inliers(pairs: &[PointPair]) -> (Pose, f64) {
    const MIN_OUTLIER_DISTANCE_ANGSTROM: f64 = 1.5;
    const ITERATION_COUNT: usize = 5;
    let fit_pairs = |inliers: &[PointPair]| {
        let pose = superpose_pairs(inliers);
        let squared_error: f64 = inliers.iter().map(|(source, target)| (pose * source - target).norm_squared()).sum();
        (pose, (squared_error / inliers.len() as f64).sqrt())
    };
    (0..ITERATION_COUNT).fold(fit_pairs(pairs), |(pose, rmsd), _| {
        let max_distance = MIN_OUTLIER_DISTANCE_ANGSTROM.max(2.0 * rmsd);
        let is_inlier = |(source, target): &PointPair| (pose * source - target).norm() <= max_distance;
        fit_pairs(&pairs.iter().copied().filter(is_inlier).collect::<Vec<_>>())
    })
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;
    use crate::geometry::{compute_pose_error, create_pose};

    #[test]
    fn superposition_recovers_random_transforms_despite_outliers() {
        let mut rng = StdRng::seed_from_u64(1);
        for _ in 0..200 {
            let mut draw = || rng.random_range(-20.0..20.0);
            let expected = create_pose([draw(), draw(), draw()], [draw(), draw(), draw(), draw()]);
            let mut pairs: Vec<PointPair> =
                (0..60).map(|_| Point::new(draw(), draw(), draw())).map(|point| (point, expected * point)).collect();
            pairs[..5].iter_mut().for_each(|pair| pair.1.x += 15.0);
            let (pose, rmsd) = superpose_inliers(&pairs);
            let (distance, angle) = compute_pose_error(&pose, &expected);
            assert!(distance < 1e-6 && angle < 1e-3 && rmsd < 1e-6, "{distance} Å, {angle}°, {rmsd} Å");
        }
    }
}
