//! What a host without a guest answers, so that it looks to guests as an idle host does in a live run.

use xorfabric_proto::table::Common;
use xorfabric_proto::wire::icmp::{Problem, Reply};
use xorfabric_proto::wire::ip::{self, Packet};
use xorfabric_proto::wire::tcp;

/// Returns the IP packet with which such a host answers the one in `bytes`: an echo reply, a TCP reset, or for UDP that
/// the port is unreachable.
pub(super) fn answer(bytes: &[u8], common: &Common) -> Option<Vec<u8>> {
    let (packet, ttl) = (Packet::parse(bytes)?, common.host_ttl);
    let reply = match packet.protocol() {
        ip::TCP => return tcp::refusal(&packet, ttl),
        ip::UDP => {
            Reply::error(bytes, Problem::NoService, packet.destination(), ttl, common.host_mtu)?
        }
        _ => Reply::echo(&packet, ttl)?,
    };
    let mut answer = vec![0; reply.total_len()];
    reply.emit(&mut answer);
    Some(answer)
}
