//! The header of the `uet` transport, which follows a flow's [common header](super::flow).
//!
//! The first byte has the opcode in its high three bits, then the attempt in two bits, and then three flags. Sequence
//! numbers and credit have 24 bits, and wrap. The layout is our own, and not that of the Ultra Ethernet specification.

use smallvec::SmallVec;

/// The length of a data packet's header. A pull target adds [`TARGET_LEN`].
pub const DATA_LEN: usize = 4;
/// The length of a pull target.
pub const TARGET_LEN: usize = 3;
/// The number of packets that one SACK covers.
pub const SACK_BITS: u64 = 64;
/// The header counts the transmissions of a packet modulo this.
pub const ATTEMPTS: u8 = 4;

/// The low 24 bits of a count of packets or of credit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Wrapped(u32);

impl Wrapped {
    /// Returns the low bits of `count`.
    #[inline]
    pub fn of(count: u64) -> Self {
        Self(count as u32 & 0xff_ffff)
    }

    /// Returns the count with these low bits that is nearest to `known`, or `None` if that would be negative.
    #[inline]
    pub fn near(self, known: u64) -> Option<u64> {
        known.checked_add_signed(((self.0.wrapping_sub(known as u32) << 8) as i32 >> 8).into())
    }
}

/// One transmission of a packet.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Transmission {
    /// The packet sequence number (PSN).
    pub psn: Wrapped,
    /// The number of earlier transmissions of the packet, modulo [`ATTEMPTS`].
    pub attempt: u8,
}

/// A selective acknowledgement.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sack {
    /// The PSN for which the lowest bit of `bits` stands.
    pub base: Wrapped,
    /// A bit for each packet from `base` on that has arrived.
    pub bits: u64,
}

/// The header of one packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Header {
    /// Payload.
    Data {
        /// Which packet this is.
        packet: Transmission,
        /// Whether the sender requests an ACK (AR).
        asks: bool,
        /// Whether this is the flow's last packet.
        is_last: bool,
        /// Under RCCC, the credit that the sender wants to have been granted in all.
        target: Option<Wrapped>,
    },
    /// A request for an ACK, which under RCCC is also a request to send (RTS).
    Probe {
        /// The packet whose path the probe follows, if there is one.
        packet: Option<Transmission>,
        /// As in [`Self::Data`].
        target: Option<Wrapped>,
    },
    /// An acknowledgement.
    Ack {
        /// The packet that has caused the ACK, or that a probe has asked about.
        packet: Option<Transmission>,
        /// Whether the ACK answers a probe.
        answers_probe: bool,
        /// Whether `packet` has yet to arrive.
        is_missing: bool,
        /// The first PSN that has not arrived.
        cumulative: Wrapped,
        /// Packets that have arrived out of order.
        sack: Option<Sack>,
    },
    /// The answer to a trimmed packet.
    Nack {
        /// The packet that was trimmed.
        packet: Transmission,
        /// Whether the last router of the path has trimmed it.
        is_last_hop: bool,
        /// Whether it had an ECN mark.
        is_marked: bool,
    },
    /// RCCC's grant: all the credit that the sender has been given so far.
    Pull(Wrapped),
}

#[inline]
fn take_wrapped(bytes: &mut &[u8]) -> Option<Wrapped> {
    let (&[a, b, c], rest) = bytes.split_first_chunk()?;
    *bytes = rest;
    Some(Wrapped(u32::from_be_bytes([0, a, b, c])))
}

impl Header {
    /// Returns the header in `bytes`, or `None` if they hold none.
    #[inline]
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let (&first, mut rest) = bytes.split_first()?;
        let psn = take_wrapped(&mut rest)?;
        let packet = Transmission { psn, attempt: (first >> 3) % ATTEMPTS };
        let [a, b, c] = [1, 2, 4].map(|flag| first & flag != 0);
        Some(match first >> 5 {
            0 => Self::Data { packet, asks: a, is_last: b, target: take_wrapped(&mut rest) },
            1 => Self::Probe { packet: a.then_some(packet), target: take_wrapped(&mut rest) },
            2 => Self::Ack {
                packet: a.then_some(packet),
                answers_probe: b,
                is_missing: c,
                cumulative: take_wrapped(&mut rest)?,
                sack: (take_wrapped(&mut rest).zip(rest.first_chunk()))
                    .map(|(base, &bits)| Sack { base, bits: u64::from_be_bytes(bits) }),
            },
            3 => Self::Nack { packet, is_last_hop: a, is_marked: b },
            4 => Self::Pull(psn),
            _ => return None,
        })
    }

    /// Returns the header's bytes.
    #[inline]
    pub fn bytes(self) -> SmallVec<[u8; 24]> {
        let (opcode, packet, flags, next) = match self {
            Self::Data { packet, asks, is_last, target } => {
                (0, packet, [asks, is_last, false], target)
            }
            Self::Probe { packet, target } => {
                (1, packet.unwrap_or_default(), [packet.is_some(), false, false], target)
            }
            Self::Ack { packet, answers_probe, is_missing, cumulative, .. } => {
                let flags = [packet.is_some(), answers_probe, is_missing];
                (2, packet.unwrap_or_default(), flags, Some(cumulative))
            }
            Self::Nack { packet, is_last_hop, is_marked } => {
                (3, packet, [is_last_hop, is_marked, false], None)
            }
            Self::Pull(credit) => (4, Transmission { psn: credit, attempt: 0 }, [false; 3], None),
        };
        let [a, b, c] = flags.map(u8::from);
        let first: u8 = opcode << 5 | (packet.attempt % ATTEMPTS) << 3 | c << 2 | b << 1 | a;
        let (mut bytes, mut len) = ([0; 24], DATA_LEN);
        bytes[..4].copy_from_slice(&(u32::from(first) << 24 | packet.psn.0).to_be_bytes());
        if let Some(next) = next {
            bytes[4..7].copy_from_slice(&next.0.to_be_bytes()[1..]);
            len = 7;
        }
        if let Self::Ack { sack: Some(sack), .. } = self {
            bytes[7..10].copy_from_slice(&sack.base.0.to_be_bytes()[1..]);
            bytes[10..18].copy_from_slice(&sack.bits.to_be_bytes());
            len = 18;
        }
        SmallVec::from_buf_and_len(bytes, len)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_header_has_its_documented_bytes() {
        let packet = Transmission { psn: Wrapped::of(0x1_010203), attempt: 1 };
        let nine = Wrapped::of(9);
        let ack = Header::Ack {
            packet: Some(packet),
            answers_probe: true,
            is_missing: true,
            cumulative: nine,
            sack: Some(Sack { base: nine, bits: 6 }),
        };
        let cases: [(_, &[u8]); 5] = [
            (Header::Data { packet, asks: true, is_last: false, target: None }, &[0x09, 1, 2, 3]),
            (Header::Probe { packet: None, target: Some(nine) }, &[0x20, 0, 0, 0, 0, 0, 9]),
            (ack, &[0x4f, 1, 2, 3, 0, 0, 9, 0, 0, 9, 0, 0, 0, 0, 0, 0, 0, 6]),
            (Header::Nack { packet, is_last_hop: false, is_marked: true }, &[0x6a, 1, 2, 3]),
            (Header::Pull(nine), &[0x80, 0, 0, 9]),
        ];
        for (header, bytes) in cases {
            assert_eq!(&header.bytes()[..], bytes);
            assert_eq!(Header::parse(bytes), Some(header));
        }
    }

    #[test]
    fn a_count_is_restored_across_the_wrap() {
        assert_eq!(Wrapped::of(3).near((1 << 24) - 2), Some((1 << 24) + 3));
        assert_eq!(Wrapped::of((1 << 24) - 2).near((1 << 24) + 3), Some((1 << 24) - 2));
        assert_eq!(Wrapped::of((1 << 24) - 2).near(3), None);
    }
}
