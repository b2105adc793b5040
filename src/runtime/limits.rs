//! Core and memory limits of this process, from the machine, its cgroup and its Slurm job.

use std::fs;
use std::path::Path;

/// The memory size that is assumed if the system reports none.
const FALLBACK_MEMORY_BYTES: u64 = 8 << 30;

/// Returns the number of cores that this process may use.
pub fn get_default_thread_count() -> usize {
    // The standard library respects cgroup quotas and affinity, but Slurm may be configured to enforce neither.
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    get_slurm_cpu_count(&read_positive_variable).map_or(cores, |cpus| cores.min(cpus as usize))
}

/// Returns three quarters of the lowest memory limit, in bytes. The rest covers code, buffers and fragmentation.
pub fn get_default_memory_bytes() -> u64 {
    let read = |path| fs::read_to_string(path).unwrap_or_default();
    let limits = [
        // A container may have its own `/proc/meminfo`, while the system call reports the host's memory.
        parse_total_memory(&read("/proc/meminfo")).or_else(query_physical_memory),
        read_cgroup_memory(&read("/proc/self/cgroup"), Path::new("/sys/fs/cgroup")),
        get_slurm_memory(&read_positive_variable),
    ];
    limits.into_iter().flatten().min().unwrap_or(FALLBACK_MEMORY_BYTES) / 4 * 3
}

/// Returns the value of an environment variable. Slurm uses 0 for "no limit", which gives `None`.
fn read_positive_variable(name: &str) -> Option<u64> {
    std::env::var(name).ok()?.parse().ok().filter(|&number| number > 0)
}

fn get_slurm_cpu_count(variable: &dyn Fn(&str) -> Option<u64>) -> Option<u64> {
    variable("SLURM_CPUS_PER_TASK").or_else(|| variable("SLURM_CPUS_ON_NODE"))
}

/// Prefers `SLURM_MEM_PER_CPU`: Slurm does not unset a `SLURM_MEM_PER_NODE` inherited from the submitting job.
fn get_slurm_memory(variable: &dyn Fn(&str) -> Option<u64>) -> Option<u64> {
    let per_cpu_total = variable("SLURM_MEM_PER_CPU").map(|size| size * get_slurm_cpu_count(variable).unwrap_or(1));
    per_cpu_total.or_else(|| variable("SLURM_MEM_PER_NODE")).map(|mebibytes| mebibytes << 20)
}

#[cfg(unix)]
fn query_physical_memory() -> Option<u64> {
    // SAFETY: `sysconf` has no precondition.
    let query = |name| u64::try_from(unsafe { libc::sysconf(name) }).ok();
    Some(query(libc::_SC_PHYS_PAGES)? * query(libc::_SC_PAGESIZE)?)
}

#[cfg(windows)]
fn query_physical_memory() -> Option<u64> {
    /// The layout of `MEMORYSTATUSEX`.
    #[derive(Default)]
    #[repr(C)]
    struct MemoryStatus {
        length: u32,
        load_percent: u32,
        total_physical_bytes: u64,
        other_sizes: [u64; 6],
    }
    #[link(name = "kernel32")]
    unsafe extern "system" {
        safe fn GlobalMemoryStatusEx(status: &mut MemoryStatus) -> i32;
    }
    let mut status = MemoryStatus { length: size_of::<MemoryStatus>() as u32, ..MemoryStatus::default() };
    (GlobalMemoryStatusEx(&mut status) != 0).then_some(status.total_physical_bytes)
}

fn parse_total_memory(meminfo: &str) -> Option<u64> {
    let line = meminfo.lines().find_map(|line| line.strip_prefix("MemTotal:"))?;
    Some(line.split_whitespace().next()?.parse::<u64>().ok()? << 10)
}

/// Returns the lowest limit of the process's cgroup and its ancestors, for cgroup v1 and v2.
fn read_cgroup_memory(membership: &str, mount: &Path) -> Option<u64> {
    let groups = membership.lines().filter_map(|line| {
        let (controllers, group) = line.split_once(':')?.1.split_once(':')?;
        let group = Path::new(group.trim_start_matches('/'));
        match controllers {
            "" => Some((mount.to_owned(), group, ["memory.max", "memory.high"].as_slice())),
            _ if controllers.split(',').any(|controller| controller == "memory") => {
                Some((mount.join("memory"), group, ["memory.limit_in_bytes"].as_slice()))
            }
            _ => None,
        }
    });
    let mut files = Vec::new();
    for (root, group, names) in groups {
        for directory in group.ancestors() {
            files.extend(names.iter().map(|name| root.join(directory).join(name)));
        }
    }
    files.iter().filter_map(|file| fs::read_to_string(file).ok()?.trim().parse().ok()).min()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn physical_memory_is_in_bytes_and_covers_meminfo() {
        let meminfo = fs::read_to_string("/proc/meminfo").unwrap_or_default();
        let min_bytes = parse_total_memory(&meminfo).unwrap_or(1 << 30);
        assert!((min_bytes..1 << 46).contains(&query_physical_memory().unwrap()));
    }

    #[test]
    fn cgroup_memory_includes_ancestor_limits_in_v1_and_v2() {
        let mount = tempfile::tempdir().unwrap();
        for (file, limit) in [
            ("job/memory.max", "2000\n"),
            ("job/step/memory.max", "max\n"),
            ("memory/memory.limit_in_bytes", "3000\n"),
            ("memory/job/memory.limit_in_bytes", "9223372036854771712\n"),
        ] {
            let file = mount.path().join(file);
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(file, limit).unwrap();
        }
        assert_eq!(read_cgroup_memory("0::/job/step\n", mount.path()), Some(2000));
        assert_eq!(read_cgroup_memory("5:cpu:/job\n4:memory:/job\n", mount.path()), Some(3000));
        assert_eq!(read_cgroup_memory("0::/\n", mount.path()), None);
    }

    #[test]
    fn slurm_memory_prefers_per_cpu_to_inherited_per_node() {
        let get_memory = |variables: &'static [(&str, u64)]| {
            get_slurm_memory(&|name| variables.iter().find(|(key, _)| *key == name).map(|&(_, value)| value))
        };
        assert_eq!(get_memory(&[("SLURM_MEM_PER_NODE", 4096)]), Some(4 << 30));
        assert_eq!(get_memory(&[("SLURM_MEM_PER_CPU", 1024), ("SLURM_CPUS_PER_TASK", 3)]), Some(3 << 30));
        assert_eq!(
            get_memory(&[("SLURM_MEM_PER_NODE", 65536), ("SLURM_MEM_PER_CPU", 1024), ("SLURM_CPUS_PER_TASK", 2)]),
            Some(2 << 30)
        );
        assert_eq!(get_memory(&[("SLURM_CPUS_PER_TASK", 3)]), None);
    }
}
