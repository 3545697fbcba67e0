//! Shapes and strides.

/// The most dimensions that a view can have.
pub const MAX_RANK: usize = 3;

/// Unused dimensions have size 1. A dimension of size 1 has stride 0, so that it can be broadcast.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    rank: usize,
    shape: [usize; MAX_RANK],
    pub strides: [usize; MAX_RANK],
}

impl Layout {
    pub fn strided<const RANK: usize>(shape: [usize; RANK], strides: [usize; RANK]) -> Self {
        const { assert!(RANK <= MAX_RANK, "a view has at most three dimensions") };
        Self::of_slices(&shape, &strides)
    }

    /// There must be a stride for each size, and at most [`MAX_RANK`].
    #[inline]
    pub fn of_slices(shape: &[usize], strides: &[usize]) -> Self {
        let mut layout = Self { rank: shape.len(), shape: [1; MAX_RANK], strides: [0; MAX_RANK] };
        for axis in 0..shape.len() {
            layout.shape[axis] = shape[axis];
            layout.strides[axis] = if shape[axis] > 1 && !shape.contains(&0) { strides[axis] } else { 0 };
        }
        layout
    }

    pub fn contiguous<const RANK: usize>(shape: [usize; RANK]) -> Self {
        let stride = |axis: usize| shape[axis + 1..].iter().copied().fold(1, usize::saturating_mul);
        Self::strided(shape, std::array::from_fn(stride))
    }

    pub fn transposed(mut self) -> Self {
        if self.rank < 2 {
            return Self { rank: 2, ..self };
        }
        self.shape.swap(self.rank - 2, self.rank - 1);
        self.strides.swap(self.rank - 2, self.rank - 1);
        self
    }

    pub fn shape(&self) -> &[usize] {
        &self.shape[..self.rank]
    }

    /// Elements from the first to the last, both included. Saturates.
    pub fn span(&self) -> usize {
        if self.shape.contains(&0) {
            return 0;
        }
        let reach = |axis: usize| (self.shape[axis] - 1).saturating_mul(self.strides[axis]);
        (0..MAX_RANK).map(reach).fold(1, usize::saturating_add)
    }

    /// Whether each stride steps over all that the smaller ones reach, so that no two indices meet.
    pub fn is_nested(&self) -> bool {
        let mut axes: [_; MAX_RANK] = std::array::from_fn(|axis| (self.strides[axis], self.shape[axis]));
        axes.sort_unstable();
        let mut span = 1usize;
        let nests = |&(stride, size): &(usize, usize)| {
            let clears = size <= 1 || stride >= span;
            span = span.saturating_add(stride.saturating_mul(size.saturating_sub(1)));
            clears
        };
        self.shape.contains(&0) || axes.iter().all(nests)
    }
}
