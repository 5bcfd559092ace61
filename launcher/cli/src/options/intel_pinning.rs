//! Translates Intel MPI's pinning controls into prun's options.

use super::{Id, Translation};
use prun::binding::CpuSet;
use prun::options::{Value, ValueError};

/// Each control's name in `-binding`, and its variable.
pub(crate) const CONTROLS: [(&str, &str); 5] = [
    ("pin", "I_MPI_PIN"),
    ("domain", "I_MPI_PIN_DOMAIN"),
    ("map", "I_MPI_PIN_PROCESSOR_LIST"),
    ("order", "I_MPI_PIN_ORDER"),
    ("cell", "I_MPI_PIN_CELL"),
];

/// Translates `-binding "pin=1;domain=socket"`, `-cpu-bind list:0-3:4-7`, or a `--bind-to` value.
pub(crate) fn binding(value: Value) -> Result<Translation, ValueError> {
    let text = value.text()?;
    if let Some(lists) = text.strip_prefix("list:") {
        let sets = lists.replace(',', "+").replace(':', ",");
        return Ok(bind_to_cpus(&sets));
    }
    if !text.contains('=') {
        return Ok(Translation::of(Id::BindTo, text));
    }
    let mut controls = Vec::new();
    for item in text.split(';').filter(|item| !item.trim().is_empty()) {
        let expected = ValueError::Expected("KEY=VALUE;KEY=VALUE");
        let (key, value) = item.split_once('=').ok_or(expected)?;
        controls.push((Value::new(key).choice(&CONTROLS)?, value.trim().to_owned()));
    }
    // `omp` depends on a variable that a later option may set, so it waits as variables do.
    let by_threads = |(_, value): &(&str, String)| value.to_ascii_lowercase().starts_with("omp");
    if controls.iter().any(by_threads) {
        let variable = |(name, value)| (Id::GlobalEnv, format!("{name}={value}"));
        return Ok(controls.into_iter().map(variable).collect());
    }
    Ok(pinning(&controls, None))
}

/// Translates controls, named by their variables. `threads` is `OMP_NUM_THREADS`.
pub(crate) fn pinning(controls: &[(&str, String)], threads: Option<&str>) -> Translation {
    let [pin, domain, list, order, cell] = CONTROLS.map(|(_, variable)| {
        let found = controls.iter().rfind(|(name, _)| *name == variable);
        found.map(|(name, value)| (*name, value.trim().to_ascii_lowercase()))
    });
    if pin.is_some_and(|(_, value)| matches!(Value::new(&value).flag(), Ok(false))) {
        return Translation::of(Id::BindTo, "none");
    }
    let mut unmatched = Vec::new();
    let mut or_note = |(name, _): &(&str, String), translation: Option<Translation>| {
        translation.unwrap_or_else(|| {
            unmatched.push(format!(
                "{name} has no effect with this value; see --map-by"
            ));
            Translation::default()
        })
    };
    // A domain overrides a list, as in Intel's launcher.
    let mut translation = match (&domain, &list, &cell) {
        (Some(domain), ..) => or_note(domain, by_domain(&domain.1, threads)),
        (_, Some(list), _) => or_note(list, by_list(&list.1)),
        (.., Some(cell)) => or_note(cell, (cell.1 == "core").then(Translation::default)),
        _ => Translation::default(),
    };
    if let Some(order) = &order {
        let neighbours_adjoin = ["bunch", "compact", "range"].contains(&order.1.as_str());
        or_note(order, neighbours_adjoin.then(Translation::default));
    }
    translation.notes = unmatched;
    translation
}

fn bind_to_cpus(sets: &str) -> Translation {
    Translation::of(Id::BindTo, format!("user:{sets}"))
}

fn by_domain(domain: &str, threads: Option<&str>) -> Option<Translation> {
    if let Some(masks) = domain.strip_prefix('[') {
        let sets: Option<Vec<_>> = masks.strip_suffix(']')?.split(',').map(mask).collect();
        return Some(bind_to_cpus(&sets?.join(",")));
    }
    let shape = domain
        .strip_suffix(":compact")
        .or(domain.strip_suffix(":platform"))
        .unwrap_or(domain);
    let size = match (shape, threads) {
        ("auto", _) => return Some(Translation::default()),
        ("node", _) | ("omp", None) => return Some(Translation::of(Id::BindTo, "none")),
        ("core" | "socket" | "numa", _) => return Some(Translation::of(Id::MapBy, shape)),
        ("sock", _) => return Some(Translation::of(Id::MapBy, "socket")),
        ("cache1", _) => return Some(Translation::of(Id::MapBy, "l1cache")),
        ("cache2", _) => return Some(Translation::of(Id::MapBy, "l2cache")),
        ("cache3" | "cache", _) => return Some(Translation::of(Id::MapBy, "l3cache")),
        ("omp", Some(threads)) => threads.split(',').next()?,
        (size, _) => size,
    };
    // Intel counts hardware threads.
    let count = Value::new(size).count().ok()?;
    let mut translation = Translation::of(Id::CpusPerRank, count.to_string());
    translation.settings.push((Id::HwthreadCpus, "yes".into()));
    Some(translation)
}

/// Lists the CPUs of a hexadecimal mask, as `0+1+4`.
fn mask(text: &str) -> Option<String> {
    let mut cpus = Vec::new();
    let digits = text.trim().trim_start_matches("0x").chars();
    for (place, digit) in digits.rev().enumerate() {
        let digit = digit.to_digit(16)?;
        let bits = (0..4).filter(|bit| digit >> bit & 1 == 1);
        cpus.extend(bits.map(|bit| (place * 4 + bit).to_string()));
    }
    (!cpus.is_empty()).then(|| cpus.join("+"))
}

fn by_list(list: &str) -> Option<Translation> {
    Some(match list {
        "all" => Translation::of(Id::MapBy, "hwthread"),
        "allcores" => Translation::of(Id::MapBy, "core"),
        "allsocks" => Translation::of(Id::MapBy, "socket"),
        _ => {
            let mut cpus = Vec::new();
            for part in list.split(',') {
                let set: CpuSet = part.parse().ok()?;
                cpus.extend(set.iter().map(|cpu| cpu.to_string()));
                if cpus.len() > prun::binding::limits::CPUS as usize {
                    return None;
                }
            }
            bind_to_cpus(&cpus.join(","))
        }
    })
}
