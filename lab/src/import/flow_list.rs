//! The lists of flows of the ns-3 RDMA simulators.

use serde::{Deserialize, Serialize};
use xorfabric_proto::{HostId, Lane, Time};

use super::text::{Row, counted};
use super::{Heading, LARGEST_FLOW, Reading, Scale, Text, Unit};
use crate::Error;

/// The payload of a packet in DCQCN's simulator, in bytes.
pub(super) const PACKET_BYTES: u64 = 1000;
const FORMS: &str = "a line is `src dst class port bytes start`, the same without the port, or `src dst class packets start stop`";

/// The columns of an ns-3 list, after `src dst class`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Columns {
    /// The columns are `port bytes start`.
    Hpcc,
    /// The columns are `bytes start`.
    Conweave,
    /// The columns are `packets start stop`.
    Dcqcn,
}

impl Columns {
    fn names(self) -> &'static [&'static str] {
        match self {
            Self::Hpcc => &["src", "dst", "class", "port", "size", "start"],
            Self::Conweave => &["src", "dst", "class", "size", "start"],
            Self::Dcqcn => &["src", "dst", "class", "size", "start", "stop"],
        }
    }
}

/// The unit of the times in a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum TimeUnit {
    Ps,
    Ns,
    Us,
    Ms,
    S,
}

impl TimeUnit {
    fn nanos(self) -> f64 {
        [1e-3, 1.0, 1e3, 1e6, 1e9][self as usize]
    }

    /// Returns the field at `index`, converted from this unit to nanoseconds. Errors call the field `what`.
    pub(super) fn read(self, row: &Row, index: usize, what: &str) -> Result<f64, Error> {
        // Three decimals are usual in the larger units.
        if matches!(self, Self::Ps | Self::Ns) {
            row.check_ungrouped(index, what)?;
        }
        Ok(row.number(index, what)? * self.nanos())
    }
}

/// One flow of a list, read from one line.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Listed {
    pub(crate) ends: [HostId; 2],
    pub(crate) class: Option<u8>,
    pub(crate) port: Option<u16>,
    pub(crate) bytes: u64,
    pub(crate) start: Time,
    pub(crate) stop: Time,
}

/// The hosts that a list may name.
#[derive(Clone, Copy)]
pub(crate) struct Hosts<'a> {
    pub(crate) count: usize,
    /// Each host's number in the topology's file, in ascending order, if the topology came from a file.
    pub(crate) numbers: Option<&'a [u64]>,
}

impl Hosts<'_> {
    pub(super) fn find(self, row: &Row, numbers: [u64; 2]) -> Result<[HostId; 2], Error> {
        let find = |number| {
            let index =
                self.numbers.map_or(Some(number as usize), |all| all.binary_search(&number).ok());
            index.filter(|&index| index < self.count).map(HostId::new).ok_or_else(|| {
                let remedy = match self.numbers {
                    Some(_) => {
                        "use the numbers of the topology's file, and none of a switch".into()
                    }
                    None => format!("the topology has hosts 0 to {}", self.count - 1),
                };
                row.refuse(format!("there is no host {number}"), remedy)
            })
        };
        match [find(numbers[0])?, find(numbers[1])?] {
            [from, to] if from == to => {
                Err(row.refuse("this flow goes from a host to itself", "give it two hosts"))
            }
            ends => Ok(ends),
        }
    }
}

pub(super) fn size(row: &Row, index: usize, unit: f64) -> Result<u64, Error> {
    let bytes = row.whole(index, "size")? as f64 * unit;
    match (1.0..=LARGEST_FLOW as f64).contains(&bytes) {
        true => Ok(bytes as u64),
        false => Err(row.refuse(
            format!("a flow cannot have {bytes} bytes"),
            format!("give 1 to {LARGEST_FLOW}"),
        )),
    }
}

/// Guesses which of the two six-column forms the `rows` have. `first` is the first of them, and is blamed for a tie.
fn guess_columns<'a>(first: &Row, rows: impl Iterator<Item = Row<'a>>) -> Result<Columns, Error> {
    let (mut as_hpcc, mut as_dcqcn) = (0, 0);
    for row in rows {
        let [port, size, last] = [3, 4, 5].map(|index| row.number(index, "").unwrap_or(f64::NAN));
        // Nobody writes bytes as `2.0`.
        let is_time = row
            .fields
            .get(4)
            .is_some_and(|field| field.contains('.') && !field.contains(['e', 'E']))
            && last > size;
        let is_size = size >= 1.0 && size.fract() == 0.0 && !is_time || row.may_be_grouped(4);
        as_hpcc += usize::from(port <= u16::MAX.into() && is_size);
        as_dcqcn += usize::from(last > size);
    }
    // The rows that do not fit the likelier form are then refused one by one.
    match as_hpcc.cmp(&as_dcqcn) {
        std::cmp::Ordering::Greater => Ok(Columns::Hpcc),
        std::cmp::Ordering::Less => Ok(Columns::Dcqcn),
        std::cmp::Ordering::Equal => Err(first.refuse(
            "its last columns could be `port bytes start` or `packets start stop`",
            "set `flows.columns` to \"hpcc\" for the first, or \"dcqcn\" for the second",
        )),
    }
}

/// Reads a list of the ns-3 simulators.
pub(crate) fn flow_list(
    text: &Text,
    hosts: Hosts,
    scale: Scale,
    reading: &mut Reading,
    warnings: &mut Vec<String>,
) -> Result<Vec<Listed>, Error> {
    let mut rows = text.rows().skip_while(Row::is_heading).peekable();
    let declaring = rows.next_if(|row| row.fields.len() == 1);
    let rows = rows.skip_while(Row::is_heading);
    let first = rows.clone().next().ok_or_else(|| text.lacks("flows", FORMS))?;
    let count = declaring
        .as_ref()
        .map_or_else(|| Ok(rows.clone().count() as u64), |row| row.whole(0, "count"))?;
    let columns = match (reading.columns, first.fields.len()) {
        (Some(columns), _) => columns,
        (_, 5) => Columns::Conweave,
        (_, 6) => guess_columns(&first, rows.clone().take(count.max(1) as usize))?,
        _ => return Err(first.refuse("this is no flow", FORMS)),
    };
    reading.columns = Some(columns);
    if let Some(heading) = Heading::of(text) {
        heading.check_order(columns.names())?;
        heading.check_times(reading)?;
    }
    let usual = if columns == Columns::Dcqcn { Unit::Packets } else { Unit::Bytes };
    let unit = reading.unit_bytes(text, usual, PACKET_BYTES, warnings)?;
    let time_unit = *reading.time_unit.get_or_insert(TimeUnit::S);

    let mut flows = Vec::new();
    counted((declaring.as_ref().unwrap_or(&first), count), "flows", rows, warnings, |row| {
        let wanted = columns.names().len();
        if row.fields.len() != wanted {
            return Err(
                row.refuse(format!("it has {} columns, not {wanted}", row.fields.len()), FORMS)
            );
        }
        let ends = hosts.find(&row, [row.whole(0, "source")?, row.whole(1, "destination")?])?;
        let class =
            Some(row.whole_in(row.fields[2], "class")?).filter(|&class| class < Lane::COUNT as u64);
        let class = class.ok_or_else(|| {
            row.refuse(format!("there is no class {}", row.fields[2]), "give 0 to 7")
        })?;
        let port = (columns == Columns::Hpcc)
            .then(|| row.whole(3, "port"))
            .transpose()?
            .map(u16::try_from)
            .transpose();
        let port = port.map_err(|_| {
            row.refuse(format!("there is no port {}", row.fields[3]), "give 0 to 65535")
        })?;
        let (at, time) = (3 + usize::from(port.is_some()), |index, what| {
            time_unit.read(&row, index, what).map(|nanos| scale.time(nanos))
        });
        let (bytes, start) = (size(&row, at, unit)?, time(at + 1, "start")?);
        let stop = if columns == Columns::Dcqcn { time(5, "stop")? } else { Time::NEVER };
        if stop <= start {
            return Err(row.refuse(
                "it does not stop after it starts",
                "if this is `port bytes start`, set `flows.columns = \"hpcc\"`",
            ));
        }
        flows.push(Listed { ends, class: Some(class as u8), port, bytes, start, stop });
        Ok(())
    })?;
    if flows.is_empty() { Err(text.lacks("flows", FORMS)) } else { Ok(flows) }
}
