//! Checks what is installed: prun, the system, libpmix, the program's MPI and Slurm.

use super::{Cluster, Findings, Host, Level};
use crate::text::list;
use crate::wire::host_check::{CommandError, Linkage, OnPath, OtherPrun, PRUN, Slurm};

fn describe(other: &OtherPrun) -> String {
    match &*other.says {
        "" => format!("{}, which reports no version", other.path.display()),
        says => format!("{}, which says '{says}'", other.path.display()),
    }
}

pub(super) fn versions(cluster: &Cluster, findings: &mut Findings) {
    let remedy = "install this version there, at the same path or under --prefix; jobs under Slurm require it, and jobs over ssh then need not copy it";
    for &Host { report, facts } in &cluster.hosts {
        match &facts.passed_over {
            None => findings.ok(report, format!("{PRUN} at {}", facts.agent.display())),
            Some(None) => {
                let text = "prun is not installed, so jobs run a copy from its cache";
                findings.add(Level::Note, report, text, remedy);
            }
            Some(Some(other)) => {
                let text = format!("jobs run a copy of {PRUN} in place of {}", describe(other));
                findings.add(Level::Warning, report, text, remedy);
            }
        }
    }
    let hosts = || cluster.hosts.iter();
    findings.compare(
        hosts().map(|host| (host.report, host.facts.system.clone())),
        Level::Warning,
        "give the hosts one system, or build programs on the oldest",
    );
    findings.compare(
        hosts().map(|host| (host.report, host.facts.kernel.clone())),
        Level::Note,
        "if its ranks are slower than others, boot it with the same kernel",
    );
}

pub(super) fn libpmix(cluster: &Cluster, findings: &mut Findings) {
    let loaded = cluster.hosts.iter().filter_map(|host| {
        // The text reads as in "OpenPMIx 4.2.2 (PMIx Standard: ...".
        let version = host.facts.pmix.as_ref().ok()?.split(" (").next()?;
        Some((host.report, version.into()))
    });
    findings.compare(
        loaded,
        Level::Warning,
        "install one release of libpmix on all hosts, since its servers read each other's data",
    );
    for &Host { report, facts } in &cluster.hosts {
        let Err(why) = &facts.pmix else { continue };
        let is_open_mpi = |(_, name): &(_, String)| name.contains("Open MPI");
        let (level, whom) = match &facts.program {
            Some(Linkage::Mpi(mpis)) if mpis.iter().any(is_open_mpi) => {
                (Level::Problem, "this program needs it")
            }
            _ => (Level::Warning, "Open MPI needs it"),
        };
        let remedy = prun_pmix_server::LibpmixError::REMEDY;
        findings.add(level, report, format!("{why}, and {whom}"), remedy);
    }
}

pub(super) fn mpi(cluster: &Cluster, findings: &mut Findings) {
    let Some(program) = cluster.spec.apps.first().map(|app| app.program.display()) else {
        return;
    };
    let mut used = Vec::new();
    for &Host { report, facts } in &cluster.hosts {
        let (level, text, remedy) = match &facts.program {
            None => continue,
            Some(Linkage::Missing(why)) => (
                Level::Problem,
                why.clone(),
                "put it at that path on every host, or run the job with --preload-binary",
            ),
            Some(Linkage::Broken(missing)) => (
                Level::Problem,
                format!(
                    "{program} needs {}, which the loader does not find",
                    list(missing)
                ),
                "install that there, or add its directory to LD_LIBRARY_PATH here, as `module load` does",
            ),
            Some(Linkage::Script) => (
                Level::Note,
                format!("{program} is a script, so its MPI is unknown"),
                "name the binary that it runs",
            ),
            Some(Linkage::Opaque(why)) => (
                Level::Note,
                format!("the libraries of {program} cannot be listed: {why}"),
                "ask whoever built it which MPI it holds",
            ),
            Some(Linkage::NoMpi) => (
                Level::Note,
                format!("{program} is linked with no MPI"),
                "if it loads one as it runs, as Python does, name that module's .so file",
            ),
            Some(Linkage::Mpi(mpis)) => {
                let each =
                    (mpis.iter()).map(|(path, name)| format!("{name} from {}", path.display()));
                let each = each.collect::<Vec<_>>().join(" and ");
                if mpis.iter().all(|(_, name)| *name == mpis[0].1) {
                    used.push((report, &mpis[0].1, each));
                    continue;
                }
                (
                    Level::Problem,
                    format!("{program} loads {each}"),
                    "rebuild it and its libraries with one MPI",
                )
            }
        };
        findings.add(level, report, text, remedy);
    }
    // One version may lie at different paths.
    if used.iter().all(|(_, name, _)| *name == used[0].1) {
        return (used.into_iter()).for_each(|(report, _, text)| findings.ok(report, text));
    }
    findings.compare(
        used.into_iter().map(|(report, _, text)| (report, text)),
        Level::Problem,
        "ranks must use one MPI: install the same on all hosts, or choose it with LD_LIBRARY_PATH",
    );
}

pub(super) fn slurm(cluster: &Cluster, findings: &mut Findings) {
    let is_working = |slurm: &&Slurm| slurm.version.is_ok();
    let working = || {
        let all = cluster.all.iter();
        all.filter_map(|host| Some((host.report, host.facts.slurm.as_ref().filter(is_working)?)))
    };
    findings.compare(
        working().filter_map(|(report, it)| {
            Some((report, format!("Slurm {}", it.version.as_ref().ok()?)))
        }),
        Level::Warning,
        "bring the hosts to one release; the plugin loads only into the one that it was built for",
    );
    let some_have_plugin = working().any(|(_, slurm)| matches!(slurm.plugin, Ok(true)));
    let install = "list libprun_spank.so in plugstack.conf, on the nodes and wherever srun runs";
    for &Host { report, facts } in &cluster.all {
        match facts.slurm.as_ref().map(|it| (&it.version, &it.plugin)) {
            None if working().next().is_none() => findings.ok(report, "no Slurm"),
            None => findings.add(
                Level::Note,
                report,
                "srun is not on its PATH, though other hosts have it",
                "if it is to be a node of Slurm's, install Slurm there",
            ),
            Some((_, Err(CommandError::Complaint(why)))) => findings.add(
                Level::Problem,
                report,
                format!("srun cannot load the plugin: {why}"),
                "build the plugin for this release of Slurm, and put it where plugstack.conf says",
            ),
            Some((Err(why), _) | (_, Err(why))) => findings.add(
                // Many hosts have Slurm's commands and no cluster to go with them.
                working().next().map_or(Level::Note, |_| Level::Warning),
                report,
                format!("srun does not work: {why}"),
                "see that it finds slurm.conf, or set SLURM_CONF; jobs over ssh do not need it",
            ),
            Some((_, Ok(true))) => findings.ok(report, "srun has the plugin"),
            Some((_, Ok(false))) if some_have_plugin => {
                let text = "srun lacks the plugin, which other hosts have";
                findings.add(Level::Problem, report, text, install);
            }
            Some((_, Ok(false))) => {
                let text = "srun lacks the plugin, which only `srun --prun` needs";
                findings.add(Level::Note, report, text, install);
            }
        }
    }
}

pub(super) fn path(cluster: &Cluster, findings: &mut Findings) {
    let agent = cluster.spec.agent().unwrap_or_default();
    let folder = agent.parent().unwrap_or(&agent).display();
    let remedy = format!("put {folder} first on PATH, or call prun by its full path");
    for &Host { report, facts } in &cluster.all {
        match &facts.on_path {
            OnPath::Ours(path) => findings.ok(report, format!("`prun` is {}", path.display())),
            OnPath::Other(other) => {
                let text = format!("`prun` is another program: {}", describe(other));
                findings.add(Level::Warning, report, text, &remedy);
            }
            OnPath::Nothing if report.is_local => {
                findings.add(Level::Note, report, "there is no `prun` on PATH", &remedy)
            }
            OnPath::Nothing => findings.ok(report, "no other `prun` is on PATH"),
        }
    }
}
