//! Routers in virtual machines, on Debian's cloud kernel and virtio-net. Their taps are in a namespace with no way out.

use std::fs;
use std::path::Path;
use std::process::Command;

use super::prepared;
use crate::machine;
use crate::netns::Netns;
use crate::service::{Service, eventually};
use crate::support::{BINARY, finish, number, xorfabric};

/// An emulated processor is slow, and a bridge takes the standard's pause frames. The hosts' links are the narrowest.
const SCENARIO: &str = "hotspot --set topology.kind=mesh --set topology.dims=[2] --set traffic=[] --set topology.rate=10M \
    --set topology.link=[{ends=['r1','h1'],rate='2M'}] --set flow_control.xoff=12kB --set flow_control.xon=6kB \
    --set routing.hello=200ms --set flow_control.pause_encoding=private";
const VIRTIO: &str = "virtio-net-pci";
/// A kernel may have some of these built in, or lack them.
const MODULES: &str = "virtio_ring virtio virtio_pci_legacy_dev virtio_pci_modern_dev virtio_pci failover net_failover virtio_net dca i2c-algo-bit igb";

/// Packs all that a guest needs to run these `commands`, with the files that are in `root` of the `folder`.
fn pack(folder: &Path, commands: &str) {
    let init = format!(
        "#!/bin/busybox sh\n/bin/busybox --install -s /bin\nmount -t proc proc /proc\nmount -t sysfs sysfs /sys\nmount -t devtmpfs dev /dev\n\
         for module in {MODULES}; do [ ! -e /$module.ko ] || insmod /$module.ko; done\n\
         echo 1 >/proc/sys/net/ipv6/conf/all/disable_ipv6\nuname -r\n{commands}\npoweroff -f\n"
    );
    let root = folder.join("root");
    fs::write(root.join("init"), init).unwrap();
    let script = format!(
        "set -e; mkdir bin dev proc sys; chmod +x init; cp $(command -v busybox) bin; cp {BINARY} xorfabric; \
         cp --parents -L $(ldd xorfabric bin/busybox | grep -o '/lib[^ ]*') .; \
         for module in {MODULES}; do find {} -name \"$module.ko*\" -exec cp {{}} . ';'; done; \
         find . -name '*.xz' -exec xz -d {{}} +; \
         find . | cpio --quiet -o -H newc >../initrd",
        prepared("peers/lib/modules", "").display()
    );
    finish(Command::new("sh").args(["-c", &script]).current_dir(root)).with_code(0);
}

/// Packs two agents. Each learns its number from the kernel's command line.
fn pack_agents(folder: &Path) {
    let root = folder.join("root");
    xorfabric(&format!("certificates {}", root.display())).with_code(0);
    for number in 0..2 {
        let ports = format!(
            "port = [{{ interface = 'eth1', peer = 'r{}' }}, {{ interface = 'eth2', peer = 'h{number}' }}]",
            1 - number
        );
        let file = format!(
            "name = 'r{number}'\ncontrol = 'tcp:192.0.2.1:7700'\ncertificates = '/'\nbackend = 'af_xdp'\n{ports}"
        );
        fs::write(root.join(format!("r{number}.toml")), file).unwrap();
    }
    pack(
        folder,
        "ip address add 192.0.2.1$number/24 dev eth0\nip link set eth0 up\n/xorfabric router --config /r$number.toml",
    );
}

/// Starts a guest of two cores, with a `card` on each of these `taps`, which have so many queues.
fn boot(
    lab: &Netns,
    folder: &Path,
    number: usize,
    card: &str,
    taps: [(&str, usize); 3],
) -> Service {
    let mut qemu = lab.service("qemu-system-x86_64 -nodefaults -nic none -display none -serial stdio -no-reboot -machine q35 -m 1024 -cpu max -smp 2");
    qemu.arg("-kernel")
        .arg(prepared("peers/boot", "vmlinuz"))
        .arg("-initrd")
        .arg(folder.join("initrd"));
    qemu.args(["-append", &format!("console=ttyS0 quiet panic=-1 number={number}")]);
    // For zero copy, virtio-net needs the DMA interface.
    let options = match card {
        VIRTIO => ",mq=on,vectors=10,guest_csum=off,disable-legacy=on,iommu_platform=on",
        _ => "",
    };
    for (nic, (tap, queues)) in taps.iter().enumerate() {
        // An igb takes further slots of its bus for virtual functions.
        qemu.args(["-device", &format!("pcie-root-port,id=bus{nic},slot={nic}")]);
        qemu.args([
            "-netdev",
            &format!("tap,id={tap},ifname={tap}{number},script=no,downscript=no,queues={queues}"),
        ]);
        qemu.args([
            "-device",
            &format!("{card},bus=bus{nic},netdev={tap},mac=52:54:00:00:0{number}:0{nic},romfile={options}"),
        ]);
    }
    Service::start(&mut qemu)
}

/// The standalone router, on virtio-net, and on Intel's 82576 if QEMU and the kernel have that. Zero copy needs Linux 6.13
/// on the first and 6.14 on the second.
#[test]
#[ignore = "slow"]
fn a_router_on_two_threads_forwards_between_emulated_cards() {
    let Some(_machine) =
        machine(&["busybox", "cpio", "ethtool", "ip", "iperf3", "ping", "qemu-system-x86_64"])
    else {
        return;
    };
    for card in [VIRTIO, "igb"] {
        let (lab, hosts, folder) =
            (Netns::new(false), [false; 2].map(Netns::new), tempfile::tempdir().unwrap());
        let root = folder.path().join("root");
        fs::create_dir(&root).unwrap();
        let file = "backend = 'af_xdp'\nthreads = 2\nflow_control.kind = 'pfc'\nport = [\
            { interface = 'eth0', address = '198.18.0.1/24' }, { interface = 'eth1', address = '198.18.1.1/24', rate = '10M' }]";
        fs::write(root.join("router.toml"), file).unwrap();
        let until_told =
            "ip link set eth2 up; ip address add 192.0.2.2/24 dev eth2; nc -l -p 9; kill $!; wait";
        pack(
            folder.path(),
            &format!(
                "/xorfabric doctor eth0\n/xorfabric router --config /router.toml &\n{until_told}\necho ended"
            ),
        );
        if card != VIRTIO
            && !(root.join("igb.ko").exists()
                && lab.run("qemu-system-x86_64 -device help").contains("\"igb\""))
        {
            eprintln!(
                "NOT RUN: the router on igb needs QEMU 8.0, and a kernel with that driver in target/peers"
            );
            continue;
        }
        let mut guest = boot(
            &lab,
            folder.path(),
            0,
            card,
            ["west", "east", "control"].map(|tap| (tap, if card == VIRTIO { 4 } else { 1 })),
        );
        guest.await_words("ready");
        lab.run("ip link set control0 up; ip address add 192.0.2.1/24 dev control0");
        for (number, (host, tap)) in hosts.iter().zip(["west0", "east0"]).enumerate() {
            lab.run(&format!("ip link set {tap} netns {}", host.name));
            host.run(&format!(
                "ethtool -K {tap} tx off; ip link set {tap} up; ip address add 198.18.{number}.2/24 dev {tap}; ip route add 198.18.0.0/15 via 198.18.{number}.1"
            ));
        }
        let pings =
            || finish(&mut hosts[0].command("ping -c 1 -W 1 -s 1472 198.18.1.2")).code == Some(0);
        assert!(eventually(pings), "{}", guest.said());
        let mut server =
            Service::start(&mut hosts[1].service("iperf3 --server --one-off --forceflush"));
        server.await_words("listening");
        let report =
            finish(&mut hosts[0].command(
                "iperf3 --client 198.18.1.2 --time 6 --parallel 8 --congestion cubic --json",
            ))
            .with_code(0)
            .json();
        let rate = number(&report, "end.sum_received.bits_per_second");
        assert!((1e6..10e6).contains(&rate), "{rate}: {}", guest.said());

        lab.inside(|| std::net::TcpStream::connect("192.0.2.2:9").unwrap());
        guest.await_words("ended");
        let said = guest.said();
        eprintln!("{card}, at {rate} bit/s:\n{said}");
        assert!(
            said.contains("Dropped: ")
                && !said.contains("malformed")
                && !said.contains("buffer_full")
        );
        assert!(!said.contains("zero copy   yes") || said.contains("af_xdp, zero copy"));
    }
}

#[test]
#[ignore = "slow"]
fn ping_and_tcp_cross_two_guests_with_pfc_and_int() {
    let Some(_machine) = machine(&[
        "busybox",
        "cpio",
        "curl",
        "ethtool",
        "ip",
        "iperf3",
        "ping",
        "qemu-system-x86_64",
    ]) else {
        return;
    };
    let (lab, hosts, folder) =
        (Netns::new(false), [false; 2].map(Netns::new), tempfile::tempdir().unwrap());
    pack_agents(folder.path());
    lab.run("ip link set lo up");
    let bridge = |name: &str, members: [String; 2]| {
        lab.run(&format!(
            "ip link add name {name} mtu 2000 type bridge; ip link set dev {name} up"
        ));
        members.iter().for_each(|member| {
            drop(lab.run(&format!("ip link set {member} mtu 2000 master {name} up")))
        });
    };
    for (number, host) in hosts.iter().enumerate() {
        for (tap, flag) in [("control", ""), ("link", ""), ("host", "multi_queue")] {
            lab.run(&format!("ip tuntap add {tap}{number} mode tap {flag}"));
        }
        lab.join(&format!("veth{number}"), host, "eth0", "");
        bridge(&format!("edge{number}"), [format!("host{number}"), format!("veth{number}")]);
        let [own, gateway] = [18, 19].map(|network| format!("198.{network}.0.{}", number + 1));
        host.run(&format!("ethtool -K eth0 tx off; ip address add {own}/32 dev eth0; ip route add 198.18.0.0/15 via {gateway} dev eth0 onlink"));
    }
    ["control", "link"].iter().for_each(|name| {
        bridge(&format!("{name}s"), [0, 1].map(|number| format!("{name}{number}")))
    });
    lab.run("ip address add 192.0.2.1/24 dev controls");

    let certificates = folder.path().join("root").display().to_string();
    let mut daemon = Service::start(&mut lab.service(&format!(
        "{BINARY} control {SCENARIO} --listen tcp:192.0.2.1:7700 --certificates {certificates}"
    )));
    let mut guests = [0, 1].map(|number| {
        boot(&lab, folder.path(), number, VIRTIO, [("control", 1), ("link", 1), ("host", 4)])
    });
    guests.iter_mut().for_each(|guest| guest.await_words("ready"));
    ["r0", "r1"]
        .iter()
        .for_each(|router| daemon.await_words(&format!("{router} has joined, on af_xdp")));
    let said = || format!("{}\n{}\n{}", daemon.said(), guests[0].said(), guests[1].said());
    assert!(
        eventually(
            || finish(&mut hosts[0].command("ping -c 1 -W 1 -s 1472 198.18.0.2")).code == Some(0)
        ),
        "{}",
        said()
    );

    let mut server =
        Service::start(&mut hosts[1].service("iperf3 --server --one-off --forceflush"));
    server.await_words("listening");
    let report = finish(
        &mut hosts[0].command("iperf3 --client 198.18.0.2 --time 4 --congestion cubic --json"),
    )
    .with_code(0)
    .json();
    assert!(number(&report, "end.sum_received.bytes") > 100e3, "{}", said());

    let tls = format!(
        "--cacert {certificates}/ca.pem --cert {certificates}/client.pem --resolve xorfabric-control:7700:192.0.2.1"
    );
    let counters = finish(&mut lab.command(&format!(
        "curl --silent --noproxy * {tls} https://xorfabric-control:7700/v1/counters"
    )))
    .json();
    let link = counters["links"]
        .as_array()
        .unwrap()
        .iter()
        .find(|link| link["from"] == "r0" && link["to"] == "r1")
        .unwrap();
    assert!(
        number(link, "paused_ns") > 0.0 && number(link, "int.hop_latency_ns.samples") > 50.0,
        "{link}"
    );
    assert_eq!(
        ["buffer_full", "kernel_ring", "malformed"]
            .map(|reason| number(&counters, &format!("fabric.drops.{reason}"))),
        [0.0; 3]
    );
}
