//! A coarse occupancy grid that keeps the molecules of a scene apart.

use super::fragment::Assembly;
use crate::geometry::{Point, Vector};

const CELL_COUNT: usize = 120;
const CELL_SIZE_ANGSTROM: f64 = 4.0;
/// Two assemblies are in contact, and do not collide, if at most this many beads are in occupied cells.
const MAX_CLASH_COUNT: usize = 3;
const SLIDE_STEP_ANGSTROM: f64 = 2.5;

/// One bit for each cell around the origin. All space outside the grid is free.
pub struct CollisionGrid {
    rows: Vec<u128>,
}

impl CollisionGrid {
    pub fn from_assembly(assembly: &Assembly) -> CollisionGrid {
        let mut grid = CollisionGrid { rows: vec![0; (CELL_COUNT + 1).pow(2)] };
        grid.mark_occupied(assembly.iter_beads());
        grid
    }

    /// Marks the eight cells nearest to each of `beads`.
    pub fn mark_occupied(&mut self, beads: impl Iterator<Item = Point>) {
        for (row, bit) in beads.filter_map(|bead| locate_cell(bead, 0.5)) {
            [0, 1, CELL_COUNT + 1, CELL_COUNT + 2].into_iter().for_each(|offset| self.rows[row + offset] |= 3 << bit);
        }
    }

    pub fn is_occupied(&self, point: Point) -> bool {
        locate_cell(point, 0.0).is_some_and(|(row, bit)| self.rows[row] >> bit & 1 == 1)
    }

    /// Returns the shortest translation along the unit vector `direction`, of at least 20 Å, at which `assembly` does
    /// not collide.
    pub fn find_contact(&self, assembly: &Assembly, direction: Vector) -> Vector {
        let beads: Vec<Point> = assembly.iter_beads().collect();
        let is_free =
            |shift: &Vector| beads.iter().filter(|&bead| self.is_occupied(bead + shift)).nth(MAX_CLASH_COUNT).is_none();
        (8..).map(|step| direction * SLIDE_STEP_ANGSTROM * f64::from(step)).find(is_free).expect("the grid is finite")
    }
}

/// Returns the row and the bit of the cell that holds `point` after it is moved back by `offset` cells on each axis.
#[inline]
fn locate_cell(point: Point, offset: f64) -> Option<(usize, usize)> {
    let position = [0, 1, 2].map(|axis| point[axis] / CELL_SIZE_ANGSTROM + ((CELL_COUNT / 2) as f64 - offset));
    let [x, y, z] = position.map(|coordinate| coordinate as u32 as usize);
    position
        .iter()
        .all(|coordinate| (0.0..CELL_COUNT as f64).contains(coordinate))
        .then_some((y + z * (CELL_COUNT + 1), x))
}
