//! `prun_plan_*`: where ranks run.

use std::collections::HashSet;
use std::ffi::{CString, c_char, c_int};
use std::os::unix::ffi::OsStringExt;
use std::ptr;
use std::sync::{Arc, Mutex, PoisonError};

use prun::Job;
use prun::binding::{Hardware, Rank};

use crate::arguments::{Out, Text, c_text, index, non_null};
use crate::job::complete;
use crate::status::{Failure, Result, pointer, release, status};

/// Text that C has been given, each piece once, kept until its handle is freed.
#[derive(Default)]
pub(crate) struct StringStore(Mutex<HashSet<CString>>);

impl StringStore {
    pub(crate) fn store(&self, text: impl Into<Vec<u8>>) -> *const c_char {
        let mut all = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let text = c_text(text);
        all.insert(text.clone());
        all.get(&text).map_or(ptr::null(), |kept| kept.as_ptr())
    }
}

pub(crate) struct Plan {
    plan: Arc<prun::Plan>,
    texts: StringStore,
}

impl From<Arc<prun::Plan>> for Plan {
    fn from(plan: Arc<prun::Plan>) -> Self {
        let texts = StringStore::default();
        Self { plan, texts }
    }
}

fn placed(plan: Option<&Plan>, rank: c_int) -> Result<(&Plan, &Rank)> {
    let plan = non_null(plan, "the plan")?;
    let ranks = &plan.plan.placement().ranks;
    Ok((plan, &ranks[index(rank, ranks.len(), "rank")?]))
}

#[unsafe(no_mangle)]
extern "C" fn prun_job_plan(job: Option<&Job>, topology: Text, out: Out<*mut Plan>) -> c_int {
    status(|| {
        out.prepare("the plan")?;
        let job = complete(job)?;
        let plan = match topology.get() {
            None => job.plan(),
            Some(shape) => {
                let hardware = Hardware::load(&shape.to_string_lossy());
                let inventory = hardware.and_then(|hardware| hardware.inventory());
                job.plan_on(&inventory.map_err(Failure::argument)?)
            }
        };
        Ok(out.deliver(Arc::new(plan?).into()))
    })
}

#[unsafe(no_mangle)]
extern "C" fn prun_plan_size(plan: Option<&Plan>) -> c_int {
    status(|| Ok(non_null(plan, "the plan")?.plan.placement().ranks.len() as c_int))
}

#[unsafe(no_mangle)]
extern "C" fn prun_plan_program(plan: Option<&Plan>, rank: c_int) -> c_int {
    status(|| Ok(placed(plan, rank)?.1.app as c_int))
}

#[unsafe(no_mangle)]
extern "C" fn prun_plan_local_rank(plan: Option<&Plan>, rank: c_int) -> c_int {
    status(|| Ok(placed(plan, rank)?.1.local_rank as c_int))
}

#[unsafe(no_mangle)]
extern "C" fn prun_plan_host(plan: Option<&Plan>, rank: c_int) -> *const c_char {
    pointer(|| {
        let (Plan { plan, texts }, rank) = placed(plan, rank)?;
        Ok(texts.store(&*plan.placement().hosts[rank.host as usize].host.name))
    })
}

#[unsafe(no_mangle)]
extern "C" fn prun_plan_cpus(plan: Option<&Plan>, rank: c_int) -> *const c_char {
    pointer(|| {
        let (plan, rank) = placed(plan, rank)?;
        let cpus = rank.binding.cpus.as_ref().map(ToString::to_string);
        Ok(plan.texts.store(cpus.unwrap_or_default()))
    })
}

#[unsafe(no_mangle)]
extern "C" fn prun_plan_variable(plan: Option<&Plan>, rank: c_int, name: Text) -> *const c_char {
    pointer(|| {
        let (Plan { plan, texts }, _) = placed(plan, rank)?;
        let name = non_null(name.get(), "the variable's name")?;
        let mut variables = plan.environment(rank as u32).into_iter();
        let found = variables.find(|(known, _)| known == name);
        Ok(found.map_or(ptr::null(), |(_, value)| texts.store(value.into_vec())))
    })
}

#[unsafe(no_mangle)]
extern "C" fn prun_plan_notes(plan: Option<&Plan>) -> *const c_char {
    pointer(|| {
        let Plan { plan, texts } = non_null(plan, "the plan")?;
        Ok(texts.store(plan.notes().join("\n")))
    })
}

#[unsafe(no_mangle)]
extern "C" fn prun_plan_free(plan: Option<Box<Plan>>) {
    release(plan);
}
