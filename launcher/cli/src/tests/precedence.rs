//! Which value counts when options, variables and files disagree.

use super::*;

#[test]
fn a_weaker_source_never_undoes_an_option() {
    for (name, value, line, what_is_left) in [
        ("PRUN_BIND_TO", "none", "--rankfile ranks", ""),
        ("PRUN_BIND_TO", "none", "--map-by slot:PE=2", ""),
        ("PRUN_BIND_TO", "numa", "--cpus-per-rank 2", ""),
        ("PRUN_BIND_TO", "junk", "--cpus-per-rank 2", ""),
        (
            "PRUN_BIND_TO",
            "hwthread",
            "--cpus-per-rank 2",
            "--bind-to hwthread",
        ),
        ("PRUN_CPUS_PER_RANK", "2", "--bind-to numa", ""),
        ("PRUN_CPUS_PER_RANK", "2", "--rankfile ranks", ""),
        ("PRUN_MAP_BY", "ppr:1:numa", "-N 4", "--map-by numa"),
        ("PRUN_MAP_BY", "ppr:1:node", "-N 4", "--map-by slot"),
        (
            "PRUN_MAP_BY",
            "numa:PE=2",
            "--cpus-per-rank 4",
            "--map-by numa",
        ),
        (
            "PRUN_MAP_BY",
            "numa:PE=2",
            "--bind-to numa",
            "--map-by numa",
        ),
        ("PRUN_MAP_BY", ":NOOVERSUBSCRIBE", "--oversubscribe", ""),
        // A modifier that is overridden takes no neighbour with it.
        (
            "PRUN_MAP_BY",
            "numa:PE=2,SPAN",
            "--cpus-per-rank 4",
            "--map-by numa:SPAN",
        ),
    ] {
        let built = try_build(&format!("{line} app"), &[(name, value)]).unwrap();
        let wanted = build(&format!("{line} {what_is_left} app"));
        assert_eq!(built.whole, wanted.whole, "{name}={value} {line}");
    }
}

#[test]
fn each_program_keeps_its_own() {
    let job =
        build("-x A=1 -env B 2 -n 2 -wdir /a one -n 9 : -x C=3 -genv D 4 -mca pml ucx -H b two")
            .job;
    assert_eq!(assignments(&job.environment), ["A=1", "D=4"]);
    let [one, two] = &job.programs[..] else {
        panic!()
    };
    assert_eq!(assignments(&one.environment), ["B=2"]);
    assert_eq!(assignments(&two.environment), ["C=3", "OMPI_MCA_pml=ucx"]);
    assert_eq!(one.args, ["-n", "9"]);
    assert_eq!(
        (one.directory.as_deref(), &two.directory),
        (Some("/a".as_ref()), &None)
    );
    assert_eq!(
        job.placement
            .programs
            .iter()
            .map(|own| own.count)
            .collect::<Vec<_>>(),
        [Some(2), None]
    );
    assert!(refusal("--bind-to core a : --bind-to none b").contains("all programs share"));
}

#[test]
fn sources_rank_in_order() {
    let (_site, site) = file("grace = 7\n[env]\nA = 'site'\nB = 'site'");
    let (_user, user) =
        file("version = 1\ngrace = '6s'\n[env]\nA = 'user'\n[settings]\ntls = 'sm'");
    let (_tune, tune) = file("odls_base_sigkill_timeout = 5");
    let mut line = vec![
        "--grace 1".into(),
        "--mca odls_base_sigkill_timeout 2".into(),
        format!("--tune {tune}"),
    ];
    let mut variables = vec![
        ("PRUN_GRACE", "3"),
        ("OMPI_MCA_odls_base_sigkill_timeout", "4"),
        ("PRUN_CONFIG", &user),
        ("PRUN_SITE_CONFIG", &site),
    ];
    let job = try_build("app", &[&variables[..], &[("B", "mine")]].concat())
        .unwrap()
        .job;
    assert_eq!(assignments(&job.environment), ["A=site", "A=user"]);
    for seconds in 1..=7 {
        let job = try_build(&format!("{} app", line.join(" ")), &variables)
            .unwrap()
            .job;
        assert_eq!(job.grace, Duration::from_secs(seconds));
        match seconds {
            1 | 2 | 5 => drop(line.remove(0)),
            _ => drop(variables.remove(0)),
        }
    }
}

#[test]
fn an_option_hides_its_alternatives_in_weaker_sources() {
    let variables = [
        ("PRUN_HOSTFILE", "/missing"),
        ("PRUN_MAP_BY", "numa"),
        ("PRUN_TAG_OUTPUT", "1"),
    ];
    let line = "-H a --rankfile ranks -l app";
    assert_eq!(
        try_build(line, &variables).unwrap().whole,
        build(line).whole
    );
}

#[test]
fn modifiers_of_map_by_hide_weaker_sources() {
    let variables = [
        ("OMPI_MCA_rmaps_base_oversubscribe", "0"),
        ("PRUN_CPUS_PER_RANK", "2"),
    ];
    let line = "--map-by slot:PE=3:OVERSUBSCRIBE app";
    assert_eq!(
        try_build(line, &variables).unwrap().whole,
        build(line).whole
    );
    let variables = [("PRTE_MCA_rmaps_default_mapping_policy", ":oversubscribe")];
    let job = try_build("--map-by node app", &variables).unwrap().job;
    assert_eq!(job.placement.oversubscribe, Some(true));
}

#[test]
fn the_jobs_hosts_stand_beside_a_programs_own() {
    let request = build("-hosts a,b -host b one : two").job.placement;
    assert!(request.hosts.names().eq(["a", "b"]) && request.programs[0].hosts.names().eq(["b"]));
}
#[test]
fn a_pools_name_in_a_variable_only_says_which() {
    let pool = |line| {
        try_build(line, &[("PRUN_POOL_NAME", "mine")])
            .unwrap()
            .job
            .pool
    };
    assert!(pool("app").is_none());
    assert_eq!(pool("--pool app").unwrap().name(), "mine");
}
