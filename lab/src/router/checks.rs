//! What keeps an interface from serving a router. `router` refuses it, and `doctor` says so beforehand.

use xorfabric_deploy::Interface;
use xorfabric_proto::Invalid;
use xorfabric_proto::settings::{FlowControlKind, PauseEncoding};
use xorfabric_proto::table::Common;

/// The most receive queues of one interface for each thread. Each costs the kernel memory for every frame of the UMEM.
const MOST_QUEUES: usize = 32;

/// Returns why AF_XDP cannot bind all receive queues of `interface` on so many `threads`, if it cannot.
pub(crate) fn too_many_queues(
    Interface { name, queues, .. }: &Interface,
    threads: usize,
) -> Option<String> {
    let most = MOST_QUEUES * threads;
    (*queues > most).then(|| format!(
        "{name}: queue {most}: at most {most} of its {queues} receive queues could be bound; give it fewer, as by \
         `ethtool -L {name} combined {threads}`"
    ))
}

/// Returns the cause and the remedy, if `interface` would drop a router's standard pause frames.
pub(crate) fn drops_pauses(interface: &Interface) -> Option<(String, &'static str)> {
    let (name, driver) = (&interface.name, interface.driver.dropping_pauses()?);
    Some((
        format!(
            "the driver of {name}, {driver}, makes its card drop the pause frames that software sends, so PFC would pause nobody"
        ),
        "between two of our routers, set `flow_control.pause_encoding = \"private\"` at both; toward any other peer, use another card, or no PFC",
    ))
}

/// Refuses the first of a file's `interfaces` that would drop the pauses that the `common` settings ask for.
pub(super) fn check_pauses(common: &Common, interfaces: &[Interface]) -> Result<(), Invalid> {
    let pauses = matches!(common.flow_control, FlowControlKind::Pfc | FlowControlKind::FPfc)
        && !common.lossless.is_empty()
        && common.pause_encoding == PauseEncoding::Ieee;
    let refusal = |(at, interface)| {
        let (cause, remedy) = drops_pauses(interface).filter(|_| pauses)?;
        Some(Invalid::new(format!("port[{at}].interface"), cause, remedy))
    };
    interfaces.iter().enumerate().find_map(refusal).map_or(Ok(()), Err)
}

#[cfg(test)]
mod tests {
    use xorfabric_control::RouterFile;

    use super::*;

    #[test]
    fn a_card_that_drops_pauses_is_refused_only_where_it_would_have_to_send_them() {
        let check = |driver: &str, keys: &str| {
            let text = format!(
                "flow_control = {{ {keys} }}\nport = [{{ interface = 'a', address = '198.18.0.1/24' }}]"
            );
            let table = toml::from_str::<RouterFile>(&text).unwrap().table(&[]).unwrap();
            let mut cards = [Interface::default(), Interface::default()];
            cards[1].driver.name = Some(driver.into());
            check_pauses(&table.common, &cards).map_err(|invalid| invalid.to_string())
        };
        for driver in ["ice", "i40e", "iavf"] {
            let refusal = check(driver, "kind = 'pfc'").unwrap_err();
            assert!(refusal.contains("port[1].interface") && refusal.contains(driver), "{refusal}");
            assert_eq!(
                [check(driver, ""), check(driver, "kind = 'pfc', pause_encoding = 'private'")],
                [Ok(()), Ok(())]
            );
        }
        assert_eq!(check("mlx5_core", "kind = 'pfc'"), Ok(()));
    }
}
