//! Which rows are kept, and how they are cut into chunks. All of this is on the host.

use super::Samples;
use crate::moves::Keep;
use crate::{Result, Stream};
use std::ops::Range;

/// The rows that go through the layer, numbered along the grid.
pub struct Selection {
    samples: Samples,
    grid: [usize; 2],
    /// Each kept row's number. For sequences, the rows kept before each and then their total follow.
    /// It is empty if every row is kept.
    pub table: Vec<i64>,
    pub rows: usize,
}

/// Whole samples, counted among those that are kept, and their rows.
#[derive(Clone, Debug, PartialEq)]
pub struct Chunk {
    pub samples: Range<usize>,
    pub rows: Range<usize>,
}

impl Selection {
    pub fn everything(samples: Samples, grid: [usize; 2]) -> Self {
        Self { samples, grid, table: Vec::new(), rows: grid[0] * grid[1] }
    }

    /// On a GPU it waits for the stream, unless the integers are on the host.
    ///
    /// # Safety
    ///
    /// The integers must be bound to the stream, with the shape that the samples and the grid imply.
    pub unsafe fn new(
        samples: Samples,
        grid @ [outer, inner]: [usize; 2],
        keep: Keep,
        stream: &Stream,
    ) -> Result<Self> {
        let shape = if samples == Samples::Rows { grid } else { [outer, 1] };
        // SAFETY: the caller vouches for the shape.
        Ok(Self::from_integers(
            samples,
            [outer, inner],
            &unsafe { stream.read_integers(keep.tensor, shape) }?,
            keep.ignored,
        ))
    }

    /// A bad length keeps nothing, and a bad label its row. The loss reports both.
    fn from_integers(samples: Samples, grid @ [_, inner]: [usize; 2], integers: &[i64], ignored: Option<i64>) -> Self {
        let (mut table, mut places) = (Vec::with_capacity(integers.len()), Vec::new());
        if samples == Samples::Rows {
            table.extend((0..).zip(integers).filter(|(_, label)| Some(**label) != ignored).map(|(row, _)| row));
        } else {
            places.push(0);
            for (sample, &length) in integers.iter().enumerate() {
                let start = (sample * inner) as i64;
                table.extend(start..start + if length as u64 <= inner as u64 { length } else { 0 });
                places.push(table.len() as i64);
            }
        }
        let (rows, all) = (table.len(), Self::everything(samples, grid));
        table.extend(places);
        if rows == all.rows { all } else { Self { table, rows, ..all } }
    }

    pub fn drops_rows(&self) -> bool {
        self.rows < self.grid[0] * self.grid[1]
    }

    /// Where in the table the loss's own part starts.
    pub fn loss_offset(&self) -> usize {
        if self.samples == Samples::Rows { 0 } else { self.rows }
    }

    fn rows_before(&self, sample: usize) -> usize {
        match self.samples {
            Samples::Rows => sample,
            Samples::Sequences if self.drops_rows() => self.table[self.rows + sample] as usize,
            Samples::Sequences => sample * self.grid[1],
        }
    }

    /// There is at least one. `capacity` must be enough rows for any one sample.
    pub fn chunks(&self, capacity: usize) -> Vec<Chunk> {
        let count = if self.samples == Samples::Rows { self.rows } else { self.grid[0] };
        let (mut chunks, mut first) = (Vec::new(), 0);
        while first < count || chunks.is_empty() {
            let start = self.rows_before(first);
            let mut end = if self.samples == Samples::Rows { count.min(first + capacity) } else { first };
            while end < count && self.rows_before(end + 1) - start <= capacity {
                end += 1;
            }
            chunks.push(Chunk { samples: first..end, rows: start..self.rows_before(end) });
            first = end;
        }
        chunks
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn chunks_hold_whole_sequences_without_their_padding() {
        let selection = Selection::from_integers(Samples::Sequences, [4, 3], &[2, 3, 9, 1], None);
        assert_eq!(selection.table, [0, 1, 3, 4, 5, 9, 0, 2, 5, 5, 6]);
        assert_eq!(selection.chunks(4), [Chunk { samples: 0..1, rows: 0..2 }, Chunk { samples: 1..4, rows: 2..6 }]);
    }

    #[test]
    fn ignored_rows_take_no_room() {
        let selection = Selection::from_integers(Samples::Rows, [1, 5], &[7, -1, 0, 0, -1], Some(-1));
        assert_eq!(selection.table, [0, 2, 3]);
        assert_eq!(selection.chunks(2), [Chunk { samples: 0..2, rows: 0..2 }, Chunk { samples: 2..3, rows: 2..3 }]);
    }
}
