package supervisor

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
)

// The functions here read Linux's /proc. A process may end at any moment, so each takes an error
// for "no".

// listProcesses leaves out zombies. It is empty where there is no /proc.
func listProcesses() []process {
	entries, _ := os.ReadDir("/proc")
	var all []process
	for _, entry := range entries {
		pid, err := strconv.Atoi(entry.Name())
		if err != nil {
			continue
		}
		// The fields follow the program's name, which is in parentheses and may hold anything.
		stat := readProc(pid, "stat")
		fields := stat[strings.LastIndexByte(stat, ')')+1:]
		p := process{pid: pid}
		var state string
		if _, err := fmt.Sscan(fields, &state, &p.parent, &p.group); err == nil && state != "Z" {
			all = append(all, p)
		}
	}
	return all
}

func readProc(pid int, name string) string {
	text, _ := os.ReadFile(fmt.Sprintf("/proc/%d/%s", pid, name))
	return string(text)
}

var shells = []string{"sh", "bash", "dash", "ash", "ksh", "zsh"}

// isShell goes by the name that the program was started under, since one binary may have many.
func isShell(pid int) bool {
	program, _, _ := strings.Cut(readProc(pid, "cmdline"), "\x00")
	return slices.Contains(shells, filepath.Base(program))
}

// inBackground reports whether a shell started pid with &, which makes it ignore INT and QUIT. It
// may have set a handler for one of them since.
func inBackground(pid int) bool {
	_, rest, _ := strings.Cut(readProc(pid, "status"), "SigIgn:")
	var ignored uint64
	_, _ = fmt.Sscanf(strings.TrimSpace(rest), "%x", &ignored)
	return ignored&(1<<(syscall.SIGINT-1)|1<<(syscall.SIGQUIT-1)) != 0
}

// pipeAt names the pipe that a descriptor of pid leads to, or is empty if it leads elsewhere.
func pipeAt(pid, fd int) string {
	target, _ := os.Readlink(fmt.Sprintf("/proc/%d/fd/%d", pid, fd))
	if !strings.HasPrefix(target, "pipe:") {
		return ""
	}
	return target
}
