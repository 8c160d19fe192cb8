package gaudi

import (
	"cmp"
	"context"
	_ "embed"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/bucketwarm/bucketwarm/internal/engines"
	"github.com/bucketwarm/bucketwarm/internal/engines/cmdline"
)

//go:embed probe.py
var probeSource string

// pluginName is the probe's name among vLLM's plugins.
const pluginName = "bucketwarm"

// probeFiles make a folder on PYTHONPATH hold an installed plugin.
var probeFiles = map[string]string{
	"bucketwarm_probe.py":                   probeSource,
	"bucketwarm_probe-1.dist-info/METADATA": "Metadata-Version: 2.1\nName: bucketwarm-probe\nVersion: 1\n",
	"bucketwarm_probe-1.dist-info/entry_points.txt": "[vllm.general_plugins]\n" +
		pluginName + " = bucketwarm_probe:register\n",
}

var _ engines.ByProbe = deployment{}

// SkipWarmup implements [engines.ByProbe].
func (deployment) SkipWarmup(cmd cmdline.Command) cmdline.Command {
	return cmd.WithDefaultEnv("VLLM_SKIP_WARMUP=true")
}

// ExpectList implements [engines.ByProbe]. Sliced attention cannot be turned off once the engine has
// sized its cache with it on.
func (deployment) ExpectList(cmd cmdline.Command) cmdline.Command {
	return cmd.WithDefaultEnv(noSlicing)
}

// Attach implements [engines.ByProbe]. It adds no argument, so it works behind a script.
func (deployment) Attach(cmd cmdline.Command, dir string, host engines.Host) (cmdline.Command, io.Closer, error) {
	folder, err := writeProbe(dir)
	if err != nil {
		return cmd, nil, fmt.Errorf("write the probe: %w", err)
	}
	socket, err := listenIn(folder)
	if err != nil {
		return cmd, nil, errors.Join(fmt.Errorf("listen for the probe: %w", err), os.RemoveAll(folder))
	}
	l := &listener{folder: folder, socket: socket}
	l.closing, l.close = context.WithCancel(context.Background())
	l.running.Go(func() { l.accept(host) })

	path := folder
	if given := cmd.Getenv("PYTHONPATH"); given != "" {
		path = given + string(filepath.ListSeparator) + folder
	}
	cmd = cmd.WithEnv("PYTHONPATH=" + path)
	if allowed, limited := cmd.LookupEnv("VLLM_PLUGINS"); limited {
		cmd = cmd.WithEnv("VLLM_PLUGINS=" + allowed + "," + pluginName)
	}
	return cmd, l, nil
}

// writeProbe writes the probe to a new folder under dir, which only this user can enter.
func writeProbe(dir string) (string, error) {
	dir, err := filepath.Abs(dir)
	if err != nil {
		return "", err
	}
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return "", err
	}
	folder, err := os.MkdirTemp(dir, "bucketwarm-")
	if err != nil {
		return "", err
	}
	for name, text := range probeFiles {
		path := filepath.Join(folder, name)
		err = errors.Join(err, os.MkdirAll(filepath.Dir(path), 0o700), os.WriteFile(path, []byte(text), 0o600))
	}
	if err != nil {
		return "", errors.Join(err, os.RemoveAll(folder))
	}
	return folder, nil
}

// listenIn opens the socket in folder. A socket's path must be short, so it is reached through a
// descriptor of the folder.
func listenIn(folder string) (*net.UnixListener, error) {
	opened, err := os.Open(folder)
	if err != nil {
		return nil, err
	}
	defer opened.Close() //nolint:errcheck // it is only read
	socket, err := net.ListenUnix("unix", &net.UnixAddr{Name: fmt.Sprintf("/proc/self/fd/%d/socket", opened.Fd())})
	if err != nil {
		return nil, err
	}
	socket.SetUnlinkOnClose(false) // by then the descriptor may be another's
	return socket, nil
}

// listener serves the probes of one engine.
type listener struct {
	folder  string
	socket  *net.UnixListener
	closing context.Context
	close   context.CancelFunc
	running sync.WaitGroup
}

func (l *listener) accept(host engines.Host) {
	for {
		accepted, err := l.socket.AcceptUnix()
		if err != nil {
			return // a probe that gets no answer leaves its engine alone
		}
		connection, err := unpolled(accepted)
		if err != nil {
			host.Failed(fmt.Errorf("hear the probe: %w", err))
			continue
		}
		l.running.Go(func() { l.serve(connection, host) })
	}
}

// serve returns when the probe has gone, or when the listener is closed and all that the probe had
// sent by then has been read.
func (l *listener) serve(connection *os.File, host engines.Host) {
	fd := int(connection.Fd())
	done, stop := context.WithCancel(l.closing)
	var closing sync.WaitGroup
	closing.Go(func() {
		<-done.Done()
		_ = syscall.Shutdown(fd, syscall.SHUT_RD) // fails only if the probe has gone
	})
	converse(connection, host)
	stop()
	closing.Wait()
	_ = connection.Close() // nothing is left to send
}

// unpolled closes a connection, and returns it as a file that Go's poller does not watch. The poller
// would be woken by every step, at the engine's expense.
func unpolled(connection *net.UnixConn) (*os.File, error) {
	defer connection.Close() //nolint:errcheck // the copy stays open
	raw, err := connection.SyscallConn()
	if err != nil {
		return nil, err
	}
	var fd int
	var errCopy error
	err = raw.Control(func(polled uintptr) { fd, errCopy = unix.FcntlInt(polled, unix.F_DUPFD_CLOEXEC, 0) })
	if err := cmp.Or(err, errCopy); err != nil {
		return nil, err
	}
	if err := syscall.SetNonblock(fd, false); err != nil {
		return nil, errors.Join(err, syscall.Close(fd))
	}
	return os.NewFile(uintptr(fd), "probe"), nil
}

// Close takes in what the probes have sent, and removes their folder.
func (l *listener) Close() error {
	err := l.socket.Close()
	l.close()
	l.running.Wait()
	return errors.Join(err, os.RemoveAll(l.folder))
}
