//! Fixed-radius nearest-neighbour queries on a uniform grid.

use std::collections::HashMap;

use crate::geometry::{Bounds, Point};

pub(super) struct NeighborGrid {
    radius: f64,
    cells: HashMap<[i32; 3], Vec<(usize, Point)>>,
    /// Contains every point that has a neighbour.
    bounds: Option<Bounds>,
}

impl NeighborGrid {
    /// Indexes `points` for queries within `radius` Å.
    pub fn new(points: &[Point], radius: f64) -> NeighborGrid {
        let bounds = Bounds::from_points(points.iter().copied()).map(|bounds| bounds.expand_by(radius));
        let mut grid = NeighborGrid { radius, cells: HashMap::new(), bounds };
        for (index, point) in points.iter().enumerate() {
            grid.cells.entry(grid.get_cell(point)).or_default().push((index, *point));
        }
        grid
    }

    fn get_cell(&self, point: &Point) -> [i32; 3] {
        point.map(|value| (value / self.radius).floor() as i32).into()
    }

    /// Returns whether a sphere may contain a point that has a neighbour.
    pub fn may_intersect(&self, centre: &Point, radius: f64) -> bool {
        self.bounds.is_some_and(|Bounds { min, max }| (centre.sup(&min).inf(&max) - centre).norm() <= radius)
    }

    /// Iterates over the indexed points within the radius of `point`, each as its index and its squared distance.
    pub fn iter_neighbors(&self, point: &Point) -> impl Iterator<Item = (usize, f64)> {
        let ([x, y, z], cell_count) = (self.get_cell(point), if self.may_intersect(point, 0.0) { 27 } else { 0 });
        let get_points = move |index| self.cells.get(&[x + index % 3 - 1, y + index / 3 % 3 - 1, z + index / 9 - 1]);
        let points = (0..cell_count).filter_map(get_points).flatten();
        let distances = points.map(move |(index, other)| (*index, (other - point).norm_squared()));
        distances.filter(|&(_, squared_distance)| squared_distance <= self.radius * self.radius)
    }

    /// Returns the distance from `point` to the nearest indexed point, if that is within the radius.
    pub fn find_nearest_distance(&self, point: &Point) -> Option<f64> {
        self.iter_neighbors(point).map(|(_, squared_distance)| squared_distance).reduce(f64::min).map(f64::sqrt)
    }
}
