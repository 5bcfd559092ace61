//! Conversations with the engine, in both versions.

use super::engine::{ClientId, Engine, Output};
use crate::job::sample;

fn engine(nodes: &[u32], node: u32) -> Engine {
    Engine::new(
        sample(nodes, node),
        Box::new(|| Some(b"/dev/shm/topology.xml".to_vec())),
    )
}

fn outputs(engine: &mut Engine) -> Vec<Output> {
    std::iter::from_fn(|| engine.poll_output()).collect()
}

fn say(engine: &mut Engine, client: ClientId, text: &str) -> Vec<Output> {
    engine.handle_bytes(client, text.as_bytes());
    outputs(engine)
}

fn sent(client: ClientId, text: &str) -> Output {
    Output::Send(client, text.into())
}

fn framed(text: &str) -> String {
    format!("{:<6}{text}", text.len())
}

fn join(engine: &mut Engine, client: ClientId, rank: u32) {
    engine.handle_open(client);
    let said = say(engine, client, &format!("cmd=initack pmiid={rank}\n"));
    assert_eq!(said[0], Output::Joined(rank));
}

fn join_two(engine: &mut Engine, client: ClientId, rank: u32) {
    engine.handle_open(client);
    let hello = "cmd=init pmi_version=2 pmi_subversion=0\n".to_owned()
        + &framed(&format!("cmd=fullinit;pmirank={rank};"));
    assert_eq!(say(engine, client, &hello)[1], Output::Joined(rank));
}

#[test]
fn a_pmi_1_conversation_survives_any_split() {
    let dialogue = [
        (
            "cmd=init pmi_version=1 pmi_subversion=2",
            "cmd=response_to_init pmi_version=1 pmi_subversion=1 rc=0",
        ),
        (
            "cmd=get_maxes",
            "cmd=maxes kvsname_max=256 keylen_max=64 vallen_max=1024 rc=0",
        ),
        ("cmd=get_my_kvsname", "cmd=my_kvsname kvsname=job@1 rc=0"),
        ("cmd=get_appnum", "cmd=appnum appnum=0 rc=0"),
        ("cmd=get_universe_size", "cmd=universe_size size=1 rc=0"),
        (
            "cmd=put kvsname=job@1 key=k value=a b=c",
            "cmd=put_result rc=0",
        ),
        ("cmd=barrier_in", "cmd=barrier_out rc=0"),
        (
            "cmd=get kvsname=job@1 key=k",
            "cmd=get_result rc=0 msg=success value=a b=c",
        ),
        (
            "cmd=get key=other",
            "cmd=get_result rc=-1 msg=key_not_found",
        ),
        (
            "cmd=get key=PMI_hwloc_xmlfile",
            "cmd=get_result rc=0 msg=success value=/dev/shm/topology.xml",
        ),
        (
            "cmd=lookup_name service=s",
            "cmd=lookup_result rc=-1 msg=not_supported",
        ),
        (
            "mcmd=spawn\ntotspawns=2\nspawnssofar=1\nendcmd\nmcmd=spawn\ntotspawns=2\nspawnssofar=2\nendcmd",
            "cmd=spawn_result rc=-1 msg=not_supported",
        ),
    ];
    let all: String = dialogue
        .iter()
        .map(|(request, _)| format!("{request}\n"))
        .collect();
    let expected = dialogue.map(|(_, response)| sent(0, &format!("{response}\n")));
    for size in [1, 2, 7, 50, 5000] {
        let mut engine = engine(&[0], 0);
        join(&mut engine, 0, 0);
        all.as_bytes()
            .chunks(size)
            .for_each(|chunk| engine.handle_bytes(0, chunk));
        assert_eq!(outputs(&mut engine), expected);
    }
}

#[test]
fn a_finalize_is_recorded_before_its_answer() {
    let mut engine = engine(&[0], 0);
    join(&mut engine, 5, 0);
    assert_eq!(
        say(&mut engine, 5, "cmd=finalize\n"),
        [Output::Finalized(0), sent(5, "cmd=finalize_ack rc=0\n")]
    );
}

#[test]
fn a_barrier_carries_values_between_nodes_and_versions() {
    let (mut here, mut there) = (engine(&[0, 1], 0), engine(&[0, 1], 1));
    join(&mut here, 0, 0);
    join_two(&mut there, 0, 1);
    let first = say(&mut here, 0, "cmd=put key=a value=x;y\ncmd=barrier_in\n");
    let second = say(
        &mut there,
        0,
        &(framed("cmd=kvs-put;key=b;value=p;;q;") + &framed("cmd=kvs-fence;thrid=7;")),
    );
    let ([_, Output::Fence(first)], [_, Output::Fence(second)]) = (&first[..], &second[..]) else {
        panic!("{first:?} {second:?}");
    };
    for engine in [&mut here, &mut there] {
        engine.handle_fence(Some(&[&second[..], first].concat()));
    }
    assert_eq!(
        outputs(&mut there),
        [sent(0, &framed("cmd=kvs-fence-response;thrid=7;rc=0;"))]
    );
    assert_eq!(
        say(&mut here, 0, "cmd=get key=b\n")[1],
        sent(0, "cmd=get_result rc=0 msg=success value=p;q\n")
    );
    let found = framed("cmd=kvs-get-response;found=TRUE;value=x;;y;rc=0;");
    assert_eq!(
        say(&mut there, 0, &framed("cmd=kvs-get;jobid=;key=a;")),
        [sent(0, &found)]
    );

    // Values travel once, and a failed exchange is answered.
    assert_eq!(
        say(&mut here, 0, "cmd=barrier_in\n"),
        [Output::Fence(Vec::new())]
    );
    here.handle_fence(None);
    assert_eq!(
        outputs(&mut here),
        [sent(0, "cmd=barrier_out rc=-1 msg=barrier_failed\n")]
    );
}

#[test]
fn two_clients_of_one_rank_do_not_stand_for_another_rank() {
    let mut engine = engine(&[0, 0], 0);
    for (client, rank) in [(0, 0), (1, 0), (2, 1)] {
        join(&mut engine, client, rank);
    }
    assert_eq!(say(&mut engine, 0, "cmd=barrier_in\n"), []);
    assert_eq!(say(&mut engine, 1, "cmd=barrier_in\n"), []);
    for first in [0, 1] {
        let released = [first, 2].map(|client| sent(client, "cmd=barrier_out rc=0\n"));
        assert_eq!(say(&mut engine, 2, "cmd=barrier_in\n"), released);
    }
}

#[test]
fn a_second_program_waits_for_its_own_node_attribute() {
    let mut engine = engine(&[0, 0], 0);
    for value in ["old", "new"] {
        join_two(&mut engine, 0, 0);
        join_two(&mut engine, 1, 1);
        assert_eq!(
            say(
                &mut engine,
                1,
                &framed("cmd=info-getnodeattr;key=k;wait=TRUE;")
            ),
            []
        );
        let said = say(
            &mut engine,
            0,
            &framed(&format!("cmd=info-putnodeattr;key=k;value={value};")),
        );
        assert_eq!(
            said[0],
            sent(
                1,
                &framed(&format!(
                    "cmd=info-getnodeattr-response;found=TRUE;value={value};rc=0;"
                ))
            )
        );
        for client in [0, 1] {
            say(&mut engine, client, &framed("cmd=finalize;"));
        }
    }
}

#[test]
fn strangers_are_closed_and_broken_ranks_are_named() {
    let mut engine = engine(&[0, 0, 1], 0);
    for text in [
        "cmd=initack pmiid=2\n",
        "cmd=abort exitcode=1\n",
        "GET / HTTP/1.0\r\n",
    ] {
        engine.handle_open(0);
        assert_eq!(say(&mut engine, 0, text), [Output::Close(0)]);
    }
    for (text, fault) in [
        ("x".repeat(70_000), "over 64 KiB"),
        ("cmd=barrier_in\n".repeat(2000), "too many requests"),
    ] {
        join(&mut engine, 0, 1);
        let said = say(&mut engine, 0, &text);
        let named = |message: &str| message.starts_with("rank 1 ") && message.contains(fault);
        assert!(
            matches!(&said[..], [Output::Problem(message), Output::Close(0)] if named(message)),
            "{said:?}"
        );
    }
}

#[test]
fn damaged_input_never_panics_and_every_answer_is_well_framed() {
    let requests = [
        "initack pmiid=0",
        "fullinit pmirank=1",
        "init pmi_version=2",
        "put key=k value=v",
        "kvs-put key=k value=;;",
        "get key=PMI_process_mapping",
        "barrier_in",
        "kvs-fence",
        "finalize",
        "abort exitcode=-99999999999",
        "info-getnodeattr key=k wait=TRUE",
        "info-putnodeattr key=k value=",
        "spawn totspawns=x",
    ];
    let mut random = fastrand::Rng::with_seed(3);
    let mut answers = 0;
    for _ in 0..1500 {
        let mut engine = engine(&[0, 0, 1], 0);
        join(&mut engine, 0, 0);
        join_two(&mut engine, 1, 1);
        for _ in 0..20 {
            let (client, request) = (random.usize(..2), random.choice(requests).unwrap());
            let text = [
                format!("cmd={request}\n"),
                framed(&format!("cmd={};", request.replace(' ', ";"))),
            ];
            let mut bytes = text[client].clone().into_bytes();
            let at = random.usize(..bytes.len());
            match random.u8(..12) {
                0 => bytes[at] = random.u8(..),
                1 => bytes.truncate(at),
                2 => engine.handle_fence(Some(&bytes[at..])),
                _ => {}
            }
            engine.handle_bytes(client, &bytes);
        }
        for output in outputs(&mut engine) {
            if let Output::Send(_, bytes) = output {
                answers += 1;
                let length = format!("{:<6}", bytes.len() - 6);
                assert!(
                    bytes.starts_with(b"cmd=") && bytes.ends_with(b"\n")
                        || bytes.starts_with(length.as_bytes())
                );
            }
        }
    }
    assert!(
        answers > 5000,
        "only {answers} requests got far enough to be answered"
    );
}
