//! Adding up the results of several shards.

/// A result of which each shard has a part. The default is the result of no shard.
///
/// A part may come from another process, so merging must not panic on any numbers.
pub(super) trait Merge: Default {
    /// Adds the part of another shard.
    fn merge(&mut self, other: Self);
}

impl<T> Merge for Vec<T> {
    fn merge(&mut self, other: Self) {
        self.extend(other);
    }
}
