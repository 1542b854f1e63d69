//! Heads and daemons in one process, talking over loopback.

use std::net::SocketAddr;
use std::sync::Arc;

use stanchion_protocol::{Epoch, HostSet, Lane, Letter, Mail, Output, Proc, Rank, Stream, ToHead};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

use super::address::Stack;
use super::*;

const PATIENT: Duration = Duration::from_secs(60);
const HASTY: Duration = Duration::from_millis(50);
const LOOPBACK: NetOptions = NetOptions { interface: None, ports: None, loopback_only: true };
const INNER: Peer = Peer::Daemon(HostId(0));

fn run(test: impl Future<Output = ()>) {
    let test = async { tokio::time::timeout(2 * PATIENT, test).await.expect("the test hangs") };
    actix_rt::System::new().block_on(test);
}

struct Process {
    net: Network,
    events: UnboundedReceiver<NetEvent>,
}

fn recorder() -> (impl Fn(NetEvent), UnboundedReceiver<NetEvent>) {
    let (sender, events) = unbounded_channel();
    (move |event| drop(sender.send(event)), events)
}

impl Process {
    async fn next(&mut self) -> NetEvent {
        self.events.recv().await.unwrap()
    }

    async fn dialled(&mut self, wanted: Peer) -> LinkId {
        match self.next().await {
            NetEvent::Dialled { link, peer } if peer == wanted => link,
            other => panic!("{other:?}"),
        }
    }

    async fn link_to(&mut self, peer: Peer) -> LinkId {
        self.net.dial(peer);
        self.dialled(peer).await
    }

    async fn fail_to_dial(&mut self, wanted: Peer) -> (bool, String) {
        self.net.dial(wanted);
        loop {
            match self.next().await {
                NetEvent::DialFailed { peer, gone, reason } if peer == wanted => {
                    return (gone, reason);
                }
                NetEvent::Closed(_) => {}
                other => panic!("{other:?}"),
            }
        }
    }

    /// Returns once all its sockets are closed.
    async fn end(mut self) {
        drop(self.net);
        while self.events.recv().await.is_some() {}
    }
}

struct Job {
    key: Key,
    contact: Contact,
}

impl Job {
    fn start(options: &NetOptions) -> (Self, Process) {
        let (key, (sink, events)) = (Key::random(), recorder());
        let (net, contact) = Network::head(key.clone(), options, sink).unwrap();
        (Self { key, contact }, Process { net, events })
    }

    fn daemon_with(&self, id: u32, listen: Option<&NetOptions>, patience: Duration) -> Process {
        let (sink, events) = recorder();
        let (key, head) = (self.key.clone(), self.contact.clone());
        let options = listen.unwrap_or(&LOOPBACK);
        let net = Network::daemon(key, options, HostId(id), listen.is_some(), head, patience, sink);
        Process { net: net.unwrap(), events }
    }

    fn daemon(&self, id: u32) -> Process {
        self.daemon_with(id, None, PATIENT)
    }

    fn address(&self) -> SocketAddr {
        self.contact.addresses[0]
    }
}

fn echo(number: u64) -> Up {
    Up::Echo(number, HostSet::new())
}

fn ack() -> Down {
    Down::Mail(HostId(0), Mail::Ack(Lane::Bulk, 1))
}

fn bulk(length: usize) -> Up {
    let proc = Proc { rank: Rank(0), epoch: Epoch(0) };
    let output = Output { proc, stream: Stream::Stdout, bytes: vec![7; length].into() };
    let body = Arc::new(ToHead::Output(output));
    Up::Mail(HostId(0), Mail::Letter(Letter { lane: Lane::Bulk, number: 0, body }))
}

/// Takes connections and never says a word.
async fn black_hole() -> (TcpListener, SocketAddr) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    (listener, address)
}

#[test]
fn a_link_carries_messages_both_ways_and_delivers_the_urgent_ones_before_it_closes() {
    run(async {
        let (job, mut head) = Job::start(&LOOPBACK);
        let mut daemon = job.daemon(0);
        let link = daemon.link_to(Peer::Head).await;
        assert_eq!(link, LinkId(1));
        daemon.net.send_up(link, echo(1));
        assert_eq!(head.next().await, NetEvent::FromChild(link, echo(1)));
        head.net.send_down(link, ack());
        assert_eq!(daemon.next().await, NetEvent::FromParent(link, ack()));

        daemon.net.send_up(link, bulk(1 << 20));
        daemon.net.send_up(link, echo(2));
        daemon.net.close(link);
        daemon.net.send_up(link, echo(3));
        head.net.send_down(link, ack());
        assert_eq!(head.next().await, NetEvent::FromChild(link, echo(2)));
        assert_eq!(head.next().await, NetEvent::Closed(link));
        daemon.net.flush().await;
        assert!(daemon.events.is_empty());
    });
}

#[test]
fn what_was_flushed_arrives_though_the_sender_ends() {
    run(async {
        let (job, mut head) = Job::start(&LOOPBACK);
        let mut daemon = job.daemon(0);
        let link = daemon.link_to(Peer::Head).await;
        daemon.net.send_up(link, bulk(200_000));
        daemon.net.flush().await;
        daemon.end().await;
        assert!(head.next().await == NetEvent::FromChild(link, bulk(200_000)));
    });
}

#[test]
fn a_daemon_is_found_once_it_listens_and_is_redialled_without_the_head() {
    run(async {
        let (job, head) = Job::start(&LOOPBACK);
        let mut leaf = job.daemon(1);
        leaf.net.dial(INNER);
        leaf.link_to(Peer::Head).await;
        let mut inner = job.daemon_with(0, Some(&LOOPBACK), PATIENT);
        leaf.dialled(INNER).await;

        head.end().await;
        assert!(!leaf.fail_to_dial(Peer::Daemon(HostId(5))).await.0, "only the head is gone");
        assert!(leaf.fail_to_dial(Peer::Head).await.0);
        let link = leaf.link_to(INNER).await;
        leaf.net.send_up(link, echo(1));
        assert_eq!(inner.next().await, NetEvent::FromChild(LinkId(2), echo(1)));
        inner.end().await;
        assert!(leaf.fail_to_dial(INNER).await.0);
    });
}

#[test]
fn a_peer_is_gone_when_another_process_has_its_port_but_only_if_it_once_answered() {
    run(async {
        let (mut job, _head) = Job::start(&LOOPBACK);
        let (other_job, other_head) = Job::start(&LOOPBACK);
        let inner = job.daemon_with(0, None, PATIENT);
        let same_job = accept::listen(&inner.net.node).unwrap();
        for contact in [other_job.contact, same_job] {
            job.contact = contact;
            let mut daemon = job.daemon(1);
            let reason = format!("{}: another process answers", job.address());
            assert_eq!(daemon.fail_to_dial(Peer::Head).await, (false, reason.clone()));
            daemon.net.node.directory.note_answer(Peer::Head, job.address());
            assert_eq!(daemon.fail_to_dial(Peer::Head).await, (true, reason));
        }
        assert!(other_head.events.is_empty() && inner.events.is_empty());
    });
}

#[test]
fn silence_ends_a_dial_but_proves_nothing() {
    run(async {
        let (mut job, _head) = Job::start(&LOOPBACK);
        assert!(!job.daemon_with(1, None, HASTY).fail_to_dial(INNER).await.0);
        let (_hole, address) = black_hole().await;
        job.contact.addresses = vec![address];
        let mut daemon = job.daemon_with(1, None, HASTY);
        daemon.net.node.directory.note_answer(Peer::Head, address);
        assert_eq!(daemon.fail_to_dial(Peer::Head).await, (false, format!("{address}: no answer")));
    });
}

#[test]
fn addresses_that_lead_nowhere_are_passed_over_and_the_good_one_is_remembered() {
    run(async {
        let (mut job, _head) = Job::start(&LOOPBACK);
        let (other_job, _other_head) = Job::start(&LOOPBACK);
        let (good, (_hole, silent)) = (job.address(), black_hole().await);
        job.contact.addresses = vec![silent, other_job.address(), good];
        let mut daemon = job.daemon(0);
        daemon.link_to(Peer::Head).await;
        assert_eq!(daemon.net.node.directory.answered_at(Peer::Head), Some(good));
    });
}

#[test]
fn loopback_is_tried_only_within_its_own_namespace() {
    let [outer, loopback] = ["10.1.0.2:9", "[::1]:9"].map(|address| address.parse().unwrap());
    let mut contact = Contact { stack: Stack::here(), addresses: vec![outer, loopback] };
    assert_eq!(contact.candidates(), [loopback, outer]);
    contact.stack.namespace = Some("net:[1]".into());
    assert_eq!(contact.candidates(), [outer]);
}

#[test]
fn an_interface_is_chosen_by_name_or_subnet() {
    run(async {
        let on = |name: &str| NetOptions { interface: Some(name.into()), ..NetOptions::default() };
        for interface in ["lo", "127.0.0.0/8", "::1/128"] {
            let (job, _head) = Job::start(&on(interface));
            assert_eq!(job.address().is_ipv6(), interface == "::1/128");
            job.daemon(0).link_to(Peer::Head).await;
        }
        let error = address::bind(&on("nonesuch0")).unwrap_err().to_string();
        assert!(error.contains("\"nonesuch0\"") && error.contains("lo (127.0.0.1)"), "{error}");
    });
}

#[test]
fn by_default_both_address_families_are_served() {
    run(async {
        let (mut job, _head) = Job::start(&NetOptions::default());
        let mut loopbacks = job.contact.addresses.clone();
        loopbacks.retain(|address| address.ip().is_loopback());
        assert!(loopbacks.iter().any(SocketAddr::is_ipv4));
        assert!(loopbacks.iter().any(SocketAddr::is_ipv6));
        for address in loopbacks {
            job.contact.addresses = vec![address];
            job.daemon(0).link_to(Peer::Head).await;
        }
    });
}

#[test]
fn a_full_port_range_is_named() {
    run(async {
        let (job, _head) = Job::start(&LOOPBACK);
        let port = job.address().port();
        let options = NetOptions { ports: Some(port..=port), ..LOOPBACK };
        let error = address::bind(&options).unwrap_err().to_string();
        assert!(error.starts_with(&format!("no port from {port} to {port}")), "{error}");
    });
}

#[test]
fn both_ends_learn_of_a_wrong_version() {
    run(async {
        let (job, mut head) = Job::start(&LOOPBACK);
        let identity =
            Identity { key: job.key, me: Peer::Daemon(HostId(3)), version: "0.0.0".into() };
        let (sink, events) = recorder();
        let mut daemon =
            Process { net: Network::new(identity, &NetOptions::default(), PATIENT, sink), events };
        daemon.net.node.directory.insert(Peer::Head, job.contact);
        for peer in [Peer::Head, INNER] {
            let (gone, reason) = daemon.fail_to_dial(peer).await;
            assert!(!gone && reason.contains("0.0.0") && reason.contains(VERSION), "{reason}");
            let refusal = NetEvent::WrongVersion { host: HostId(3), version: "0.0.0".into() };
            assert_eq!(head.next().await, refusal);
        }
    });
}

#[test]
fn strangers_change_nothing_and_cannot_keep_a_daemon_out() {
    run(async {
        let (job, mut head) = Job::start(&LOOPBACK);
        let mut probe = TcpStream::connect(job.address()).await.unwrap();
        probe.write_all(b"GET /healthz HTTP/1.1\r\n\r\n").await.unwrap();
        assert_eq!(probe.read_to_end(&mut Vec::new()).await.unwrap(), 2);

        let mut silent = Vec::new();
        for _ in 0..2 * accept::MAX_STRANGERS {
            silent.push(TcpStream::connect(job.address()).await.unwrap());
        }
        let mut daemon = job.daemon(0);
        let link = daemon.link_to(Peer::Head).await;
        daemon.net.send_up(link, echo(1));
        assert_eq!(head.next().await, NetEvent::FromChild(LinkId(1), echo(1)));
        for dropped in &silent[..accept::MAX_STRANGERS] {
            let read = rustix::io::read(dropped, &mut [0]);
            assert_eq!(read, Ok(0));
        }
    });
}

#[test]
fn a_thousand_daemons_connect_at_once() {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).unwrap();
    run(async {
        let (job, mut head) = Job::start(&LOOPBACK);
        let mut daemons: Vec<_> = (0..1000).map(|id| job.daemon(id)).collect();
        daemons.iter().for_each(|daemon| daemon.net.dial(Peer::Head));
        for daemon in &mut daemons {
            let link = daemon.dialled(Peer::Head).await;
            daemon.net.send_up(link, echo(1));
            assert!(matches!(head.next().await, NetEvent::FromChild(..)));
        }
    });
}
