package site

import (
	"path"
	"regexp"
	"strings"

	"github.com/segalloc/segalloc/trace"
)

var (
	torchPackages = setOf("torch functorch torchgen triton")
	// These start a program, or wrap its functions, and never want memory themselves.
	launchers = setOf(`IPython ipykernel ipykernel_launcher.py tornado traitlets zmq nest_asyncio.py debugpy pydevd.py _pydevd_bundle
		_pytest pytest pluggy absl click typer fire hydra tqdm wrapt decorator.py typing_extensions.py`)
	// What a directory named torch holds if it is PyTorch's source, and not a user's.
	torchParts = setOf(`amp ao autograd backends compiler cuda distributed distributions export fft func fx jit linalg masked
		multiprocessing nested nn onnx optim package profiler quantization sparse special testing utils
		functional.py library.py overrides.py random.py serialization.py storage.py`)
	// Where the standard library lies on Windows, which has no lib/python3.12.
	windowsLibrary = regexp.MustCompile(`(?i)/(c?python-?\d[^/]*|pythonsoftwarefoundation[^/]*|(ana|mini)(conda|forge)\d?|envs/[^/]+)/lib/|/cpython/Lib/`)
	unixLibrary    = regexp.MustCompile(`(^|/)lib(64)?/(python|pypy)\d`)
)

func rankPython(f trace.Frame) rank {
	file := slashed(f.File)
	if inside, ok := installed(file); ok {
		switch name, _, _ := strings.Cut(inside, "/"); {
		case torchPackages[name]:
			return framework
		case launchers[name], name == plugIn:
			return standard
		}
		return library
	}
	switch {
	case strings.HasPrefix(file, "<"):
		return rankUnfiled(f)
	case containsAny(file, "/torchinductor_", "/torch_compile_cache/", "/inductor_cache/", "/__torch__"):
		return generated
	case inTorchSource(file):
		return framework
	case containsAny(file, "lib/", "lib64/", "Lib/") && (unixLibrary.MatchString(file) || windowsLibrary.MatchString(file)),
		containsAny(file, "/debugpy/", "/pydev/"), // which editors keep among their own files
		strings.Contains(file, "/"+plugIn+"/_"),   // the plug-in's launcher, run from a checkout
		path.Ext(file) == "" && path.Base(path.Dir(file)) == "bin",
		strings.HasSuffix(file, ".exe/__main__.py"):
		return standard
	case strings.Contains(file, "/transformers_modules/"): // a model's code, fetched with its weights
		return library
	}
	return user
}

// rankUnfiled ranks code that was compiled from a string.
func rankUnfiled(f trace.Frame) rank {
	switch {
	case hasAnyPrefix(f.File, "<stdin>", "<ipython-input-", "<python-input-", "<console>", "<input>", "<timed ", "<command-"):
		return user
	case strings.HasPrefix(f.File, "<frozen "), f.Function == "<module>": // as multiprocessing starts its workers
		return standard
	}
	return generated
}

// installed returns the part of a path that is inside a directory of installed packages.
func installed(file string) (inside string, ok bool) {
	for _, dir := range []string{"site-packages/", "dist-packages/"} {
		if i := strings.LastIndex(file, dir); i >= 0 {
			inside = file[i+len(dir):]
			if _, rest, egg := strings.Cut(inside, ".egg/"); egg {
				inside = rest
			}
			return inside, true
		}
	}
	return "", false
}

func inTorchSource(file string) bool {
	previous := ""
	for part := range strings.SplitSeq(file, "/") {
		if previous == "torch" && (torchParts[part] || strings.HasPrefix(part, "_") && part != "__main__.py") {
			return true
		}
		previous = part
	}
	return false
}

func containsAny(text string, parts ...string) bool {
	for _, part := range parts {
		if strings.Contains(text, part) {
			return true
		}
	}
	return false
}

func hasAnyPrefix(text string, prefixes ...string) bool {
	for _, prefix := range prefixes {
		if strings.HasPrefix(text, prefix) {
			return true
		}
	}
	return false
}

// IsPython reports whether f is a call of Python code.
func IsPython(f trace.Frame) bool { return !isGo(f) && !IsNative(f) }

// InTorch returns the path of f's file inside PyTorch's package, such as "optim/adam.py". It is empty for any other file.
func InTorch(f trace.Frame) string {
	file := "/" + slashed(f.File)
	inside, ok := installed(file)
	if ok && !strings.HasPrefix(inside, "torch/") || !ok && !inTorchSource(file) {
		return ""
	}
	return file[strings.LastIndex(file, "/torch/")+len("/torch/"):]
}
