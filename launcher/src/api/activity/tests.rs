//! The odd ranks of made-up snapshots.

use super::*;

/// A job with 128 ranks a host, each on its own CPU, which it has used fully for this many seconds.
fn busy_job(size: u32, seconds: u64) -> Snapshot {
    let view = |rank| RankView {
        id: RankId { job: 0, rank },
        host: format!("n{}", rank / 128),
        exit: None,
        process: Some(Process {
            pid: 1000 + rank,
            cpus: (rank % 128).to_string(),
            state: State::Running,
            joined: true,
            in_fence: false,
            cpu_time: Duration::from_secs(seconds),
            memory: 100 << 20,
            threads: 1,
            age: Duration::from_secs(seconds),
        }),
    };
    Snapshot {
        ranks: (0..size).map(view).collect(),
    }
}

fn process(snapshot: &mut Snapshot, rank: usize) -> &mut Process {
    snapshot.ranks[rank].process.as_mut().unwrap()
}

fn odd_ones(activity: &Activity) -> Vec<(u32, Vec<Oddity>)> {
    let odd = activity.ranks.iter().filter(|it| !it.oddities.is_empty());
    odd.map(|it| (it.rank.id.rank, it.oddities.clone()))
        .collect()
}

#[test]
fn the_overview_of_ten_thousand_ranks_has_a_line_for_each_oddity() {
    let (earlier, mut later) = (busy_job(10_000, 1000), busy_job(10_000, 1002));
    // One host has been idle for these two seconds, which its means would not show.
    (2176..2304).for_each(|rank| process(&mut later, rank).cpu_time = Duration::from_secs(1000));
    (7..1000)
        .step_by(130)
        .for_each(|rank| process(&mut later, rank).memory = 1 << 30);
    process(&mut later, 9000).state = State::Blocked;
    process(&mut later, 4001).cpus = "32".into();
    process(&mut later, 5000).cpus = "0-127".into();
    later.ranks[9984..]
        .iter_mut()
        .for_each(|it| it.process = None);
    later.ranks[9999].exit = Some(Exit::Signal(9));
    let activity = Activity::between(&earlier, &later);
    let overview = "\
ranks:  9983 running, 15 unknown, 1 blocked, 1 ended
CPU:    least 0%, median 100%, most 100%
memory: least 100.0 MiB, median 100.0 MiB, most 1024.0 MiB
no answer: 15 ranks on n78: 9984-9998
failed: 1 rank on n78: 9999
blocked: 1 rank on n70: 9000
low CPU: 128 ranks on n17: 2176-2303
high memory: 8 ranks on 8 hosts: 7,137,267,397,...
shared CPUs: 2 ranks on n31: 4000-4001
other binding: 1 rank on n39: 5000
";
    assert_eq!(activity.to_string(), overview);
    let order = [0, 15, 16, 17, 145, 153, 155, 156].map(|at| activity.ranks[at].rank.id.rank);
    assert_eq!(order, [9984, 9999, 9000, 2176, 7, 4000, 5000, 0]);
}

#[test]
fn what_most_ranks_do_is_not_odd() {
    let mut job = busy_job(5, 10);
    for rank in 0..5 {
        let process = process(&mut job, rank);
        (process.state, process.cpus) = (State::Stopped, "0-1".into());
        process.cpu_time = Duration::from_millis(300 * rank as u64);
        process.memory = (1 + 8 * rank as u64) << 20;
    }
    assert_eq!(odd_ones(&Activity::between(&Snapshot::default(), &job)), []);

    for rank in &mut job.ranks[..4] {
        (rank.exit, rank.process) = (Some(Exit::Code(0)), None);
    }
    process(&mut job, 4).state = State::Running;
    let activity = Activity::between(&Snapshot::default(), &job);
    assert_eq!(odd_ones(&activity), [(4, vec![Oddity::StillRunning])]);
}

#[test]
fn a_fence_and_a_spawned_job_are_judged_within_each_job() {
    let mut job = busy_job(6, 10);
    (0..3).for_each(|rank| process(&mut job, rank).in_fence = true);
    for rank in 4..6 {
        job.ranks[rank].id.job = 1;
        process(&mut job, rank).memory = 4 << 30;
    }
    let activity = Activity::between(&job, &job);
    assert_eq!(odd_ones(&activity), [(3, vec![Oddity::MissingFromFence])]);
    assert_eq!(activity.cpu_percent, None);
}

#[test]
fn an_idle_rank_stands_out_among_ranks_that_share_cores() {
    let mut job = busy_job(4, 100);
    for (rank, seconds) in [12, 15, 30, 0].into_iter().enumerate() {
        process(&mut job, rank).cpu_time = Duration::from_secs(seconds);
    }
    let activity = Activity::between(&Snapshot::default(), &job);
    assert_eq!(odd_ones(&activity), [(3, vec![Oddity::LowCpu])]);
}
