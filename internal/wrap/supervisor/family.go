package supervisor

import (
	"os"
	"slices"
	"syscall"
)

// process is one live process on this machine.
type process struct {
	pid, parent, group int
}

// family is the processes of one engine at some moment.
type family []process

// family lists the engine's group and all its descendants. If every child of this process is ours to
// reap, it also has the orphans that have left the group.
func (c *Child) family() family {
	all := listProcesses()
	var members family
	for grew := true; grew; {
		grew = false
		for _, p := range all {
			adopted := c.init && p.parent == os.Getpid() && !slices.Contains(c.strangers, p.pid)
			if (p.group == c.pid || adopted || members.has(p.parent)) && !members.has(p.pid) {
				members = append(members, p)
				grew = true
			}
		}
	}
	return members
}

// ownChildren lists the children that this process has now.
func ownChildren() []int {
	var children []int
	for _, p := range listProcesses() {
		if p.parent == os.Getpid() {
			children = append(children, p.pid)
		}
	}
	return children
}

func (f family) has(pid int) bool {
	return slices.ContainsFunc(f, func(p process) bool { return p.pid == pid })
}

// recipients lists the processes that must get a signal for pid to act on it. That is pid alone,
// unless it is a shell. A shell passes no signal to the command that it waits for, and runs no trap
// before that ends. What it has put in the background is for its own trap to stop.
func (f family) recipients(pid int) []int {
	recipients := []int{pid}
	if !isShell(pid) {
		return recipients
	}
	for _, p := range f {
		if p.parent == pid && !inBackground(p.pid) && !f.filtersOutput(p.pid) {
			recipients = append(recipients, f.recipients(p.pid)...)
		}
	}
	return recipients
}

// orphans lists the members that have no parent left to stop them.
func (f family) orphans() []int {
	var orphans []int
	for _, p := range f {
		if !f.has(p.parent) && !f.filtersOutput(p.pid) {
			orphans = append(orphans, p.pid)
		}
	}
	return orphans
}

// filtersOutput reports whether pid reads what another member writes, as tee does. It ends by itself
// after that member, and to stop it sooner would break the writer's pipe.
func (f family) filtersOutput(pid int) bool {
	input := pipeAt(pid, syscall.Stdin)
	return input != "" && slices.ContainsFunc(f, func(p process) bool {
		return p.pid != pid && (pipeAt(p.pid, syscall.Stdout) == input || pipeAt(p.pid, syscall.Stderr) == input)
	})
}
