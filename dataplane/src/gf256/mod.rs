//! An erasure code over GF(256), for every mechanism that needs more than an XOR.
//!
//! Packets are the columns of a Cauchy matrix, and each row gives one combination of them. Every square
//! part of such a matrix can be inverted, so any n combinations restore any n packets. Row 0 is the
//! plain XOR.
//!
//! This module uses nothing but the standard library, so that `scripts/test` can build it alone for ARM.

mod field;
#[cfg(target_arch = "x86_64")]
#[expect(unsafe_code, reason = "SIMD, behind a check of the processor")]
mod gfni;
#[expect(unsafe_code, reason = "SIMD, behind a check of the processor")]
mod kernel;

use self::kernel::Kernel;

/// The most packets that are combined.
pub(crate) const COLUMNS: usize = 64;
/// The most combinations that are made of one set of packets.
pub(crate) const ROWS: usize = 32;
const CACHE_LINE: usize = 64;

/// The factor of each packet in each combination: 1 / (row + column), with the columns numbered after
/// the rows, and each column scaled to start with 1.
static FACTORS: [[u8; COLUMNS]; ROWS] = {
    let (mut factors, mut index) = ([[0; COLUMNS]; ROWS], 0);
    while index < ROWS * COLUMNS {
        let (row, y) = (index / COLUMNS, (ROWS + index % COLUMNS) as u8);
        factors[row][index % COLUMNS] = field::multiply(y, field::inverse(row as u8 ^ y));
        index += 1;
    }
    factors
};

/// XORs `other` into the start of `sum`, as far as both reach.
#[inline]
pub fn xor_into(sum: &mut [u8], other: &[u8]) {
    Kernel::best().xor(sum, other);
}

/// Combinations of packets, built up one packet at a time. A short packet counts as padded with zeros.
///
/// A sender adds its packets and sends the rows. A receiver adds the packets and the combinations that arrived. The
/// rows of those combinations then hold only the missing packets, which [`Self::solve`] finds.
#[derive(Debug)]
pub struct Sums {
    kernel: Kernel,
    bytes: Vec<u8>,
    /// The offset of the first row, aligned because a vector that straddles two cache lines takes twice as long to
    /// store.
    start: usize,
    /// The bytes reserved for each row. `len` is how many of them the longest packet has used.
    stride: usize,
    len: usize,
    rows: usize,
}

impl Sums {
    /// Returns sums with no rows yet, for packets of up to `max_len` bytes.
    pub fn new(max_len: usize) -> Self {
        Self {
            kernel: Kernel::best(),
            bytes: Vec::new(),
            start: 0,
            stride: max_len.max(1).next_multiple_of(CACHE_LINE),
            len: 0,
            rows: 0,
        }
    }

    /// Clears the sums and sets the number of `rows`, up to `ROWS`. Allocates only for more rows than ever before.
    pub fn reset(&mut self, rows: usize) {
        let used = self.bytes[self.start..].chunks_exact_mut(self.stride).take(self.rows);
        used.for_each(|row| row[..self.len].fill(0));
        (self.rows, self.len) = (rows.min(ROWS), 0);
        self.bytes.resize(self.bytes.len().max(self.rows * self.stride + CACHE_LINE), 0);
        self.start = self.bytes.as_ptr().addr().wrapping_neg() % CACHE_LINE;
    }

    /// Returns the number of rows.
    pub fn rows(&self) -> usize {
        self.rows
    }

    /// Returns the combination in `row`, which is as long as the longest packet.
    pub fn row(&self, row: usize) -> &[u8] {
        &self.bytes[self.start + row * self.stride..][..self.len]
    }

    /// Adds the packet of a `column` to all rows.
    #[inline]
    pub fn add_packet(&mut self, column: usize, packet: &[u8]) {
        self.len = self.len.max(packet.len());
        let mut rows =
            self.bytes[self.start..].chunks_exact_mut(self.stride).zip(&FACTORS[..self.rows]);
        while let Some((first, a)) = rows.next() {
            // Two rows at once share the work of reading the packet.
            match rows.next() {
                Some((second, b)) => {
                    self.kernel.add([first, second], [a[column], b[column]], packet)
                }
                None => self.kernel.add([first], [a[column]], packet),
            }
        }
    }

    /// Adds the sender's `combination` to its own `row`.
    pub fn add_combination(&mut self, row: usize, combination: &[u8]) {
        self.len = self.len.max(combination.len());
        self.kernel.add(
            [&mut self.bytes[self.start + row * self.stride..][..self.stride]],
            [1],
            combination,
        );
    }

    /// Finds how the missing `columns` follow from as many `rows` whose combinations have been added. Returns `None` if
    /// the two lists differ in length, or if either has a repetition or is out of range.
    pub fn solve(&self, columns: &[u8], rows: &[u8]) -> Option<Solution<'_>> {
        let count = Some(rows.len()).filter(|&count| count == columns.len() && count <= ROWS)?;
        // Gauss-Jordan elimination, beside a unit matrix that becomes the inverse.
        let mut matrix = [[0; 2 * ROWS]; ROWS];
        for (index, (line, &row)) in matrix.iter_mut().zip(rows).enumerate() {
            let factors = FACTORS[..self.rows].get(usize::from(row))?;
            for (place, &column) in line.iter_mut().zip(columns) {
                *place = *factors.get(usize::from(column))?;
            }
            line[ROWS + index] = 1;
        }
        for index in 0..count {
            // In a Cauchy matrix no pivot is zero, so no rows need swapping.
            let scale = field::inverse(Some(matrix[index][index]).filter(|&pivot| pivot != 0)?);
            let mut pivot = [0; 2 * ROWS];
            self.kernel.add([&mut pivot], [scale], &matrix[index]);
            for [a, b] in matrix[..count.next_multiple_of(2)].as_chunks_mut().0 {
                let factors = [a[index], b[index]];
                self.kernel.add([a, b], factors, &pivot);
            }
            matrix[index] = pivot;
        }
        let mut solution = Solution { sums: self, rows: [0; ROWS], count, matrix };
        solution.rows[..count].copy_from_slice(rows);
        Some(solution)
    }
}

/// A solved system of [`Sums`], from which the missing packets can be written.
pub struct Solution<'a> {
    sums: &'a Sums,
    rows: [u8; ROWS],
    count: usize,
    matrix: [[u8; 2 * ROWS]; ROWS],
}

impl Solution<'_> {
    /// Writes the missing packet with this `index` among the missing columns. `packet` must be as long as a row.
    pub fn write(&self, index: usize, packet: &mut [u8]) {
        packet.fill(0);
        for (&row, &factor) in self.rows[..self.count].iter().zip(&self.matrix[index][ROWS..]) {
            self.sums.kernel.add([&mut *packet], [factor], self.sums.row(row.into()));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns a generator of pseudo-random numbers below a limit. They are the same in every run.
    pub(super) fn noise() -> impl FnMut(usize) -> usize {
        let mut state = 1u64;
        move |limit| {
            state = state
                .wrapping_mul(6_364_136_223_846_793_005)
                .wrapping_add(1_442_695_040_888_963_407);
            (state >> 33) as usize % limit
        }
    }

    #[test]
    fn any_combinations_restore_as_many_packets_of_any_lengths() {
        let (mut below, [mut sender, mut receiver]) = (noise(), [(); 2].map(|()| Sums::new(200)));
        for _ in 0..1000 {
            let (count, rows) = (1 + below(COLUMNS), 1 + below(ROWS));
            let packets: Vec<Vec<_>> =
                (0..count).map(|_| (0..below(201)).map(|_| below(256) as u8).collect()).collect();
            let lost = 1 + below(count.min(rows));
            let [missing, came] = [count, rows].map(|all| {
                let mut all: Vec<_> = (0..all as u8).collect();
                (0..lost).map(|_| all.swap_remove(below(all.len()))).collect::<Vec<_>>()
            });

            [&mut sender, &mut receiver].into_iter().for_each(|sums| sums.reset(rows));
            for (column, packet) in packets.iter().enumerate() {
                sender.add_packet(column, packet);
                if !missing.contains(&(column as u8)) {
                    receiver.add_packet(column, packet);
                }
            }
            came.iter()
                .for_each(|&row| receiver.add_combination(row.into(), sender.row(row.into())));
            let (solution, mut restored) =
                (receiver.solve(&missing, &came).unwrap(), sender.row(0).to_vec());
            for (index, packet) in
                missing.iter().map(|&column| &packets[usize::from(column)]).enumerate()
            {
                solution.write(index, &mut restored);
                let (bytes, padding) = restored.split_at(packet.len());
                assert!(bytes == packet && padding.iter().all(|&byte| byte == 0));
            }
        }
    }

    #[test]
    fn the_first_row_is_the_xor_and_impossible_questions_have_no_answer() {
        let mut sums = Sums::new(2);
        sums.reset(2);
        sums.add_packet(5, &[0b1100, 7]);
        sums.add_packet(63, &[0b1010]);
        assert_eq!(sums.row(0), [0b0110, 7]);
        for (columns, rows) in [
            (&[1, 1][..], &[0, 1][..]),
            (&[1, 2], &[1, 1]),
            (&[1], &[2]),
            (&[64], &[0]),
            (&[1], &[]),
        ] {
            assert!(sums.solve(columns, rows).is_none(), "{columns:?} {rows:?}");
        }
    }
}
