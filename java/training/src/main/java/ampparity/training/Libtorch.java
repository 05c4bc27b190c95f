package ampparity.training;

import java.io.IOException;
import java.io.UncheckedIOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.HexFormat;
import java.util.regex.Matcher;
import java.util.regex.Pattern;
import org.bytedeco.javacpp.BytePointer;
import org.bytedeco.javacpp.Loader;
import org.bytedeco.pytorch.Tensor;
import org.bytedeco.pytorch.global.torch;

/** Chooses which libtorch the binding runs on. Python's bits need Python's build of it. */
public final class Libtorch {
  private static Path chosen;

  private Libtorch() {}

  /**
   * Runs on the libtorch in this folder, in the place of Maven's. Call it first in {@code main}.
   *
   * @param folder the {@code torch/lib} of a Python wheel that has the binding's version. That of a
   *     CUDA wheel needs the folder {@code nvidia} beside {@code torch}, even on the CPU.
   * @throws IllegalArgumentException if it has no libtorch, one of another version, or one that
   *     cannot be loaded
   * @throws IllegalStateException if another libtorch is loaded already
   */
  public static synchronized void use(Path folder) {
    Path absolute = folder.toAbsolutePath();
    if (!Files.exists(absolute.resolve(System.mapLibraryName("torch_cpu")))) {
      throw new IllegalArgumentException(
          folder + " has no libtorch. Give the torch/lib of a wheel with the binding's version.");
    }
    if (absolute.equals(chosen)) {
      return;
    }
    requireTheBindingsVersion(absolute);
    System.setProperty("java.library.path", absolute.toString());
    System.setProperty("org.bytedeco.javacpp.pathsFirst", "true");
    System.setProperty("org.bytedeco.openblas.load", "none");
    // A cache of its own, since the binding takes whatever libtorch lies beside it there.
    String key = "org.bytedeco.javacpp.cachedir";
    String cache = System.getProperty(key, System.getProperty("user.home") + "/.javacpp/cache");
    System.setProperty(key, cache + "-" + HexFormat.of().toHexDigits(absolute.hashCode()));
    // Only now, since the loader reads those properties when it is first touched.
    if (Loader.getLoadedLibraries().keySet().stream().anyMatch(name -> name.contains("torch"))) {
      throw new IllegalStateException(
          "Another libtorch is loaded already. Call Libtorch.use before anything else of torch's.");
    }
    load(absolute);
    chosen = absolute;
    preferHugePages();
  }

  /**
   * Has libtorch ask for huge pages for tensors of 2 MB or more, unless the user has set its
   * switch. A large gradient gets fresh memory at every step, and faulting that in by small pages
   * takes longer than computing it. libtorch reads the switch once, as it makes its first tensor.
   */
  static void preferHugePages() {
    // Without this folder the kernel has none, and libtorch would warn.
    if (Files.exists(Path.of("/sys/kernel/mm/transparent_hugepage"))) {
      torch.set_env("THP_MEM_ALLOC_ENABLE", "1", false);
    }
  }

  /** JavaCPP would hide the error, and go on to Maven's library. */
  private static void load(Path folder) {
    try {
      System.load(folder.resolve(System.mapLibraryName("torch")).toString());
    } catch (UnsatisfiedLinkError e) {
      throw new IllegalArgumentException(
          """
          Cannot load %s. A CUDA wheel takes CUPTI, cuFile and its other CUDA libraries from the \
          folder nvidia beside torch, even on the CPU. Keep that folder there, or use a CPU wheel."""
              .formatted(e.getMessage()),
          e);
    }
  }

  /** Returns the version that runs, such as 2.10.0. */
  static String version() {
    try (BytePointer config = torch.show_config()) {
      Matcher version = Pattern.compile("TORCH_VERSION=([^,+]+)").matcher(config.getString());
      return version.find() ? version.group(1) : "unknown";
    }
  }

  /** Returns an error's message without libtorch's stack of C++ frames, or a final full stop. */
  static String reasonOf(RuntimeException error) {
    String message = String.valueOf(error.getMessage());
    return message.split("\nException raised from", 2)[0].strip().replaceFirst("\\.$", "");
  }

  /** Another version would fail to link, or crash. Only a wheel says which it is. */
  private static void requireTheBindingsVersion(Path folder) {
    Path file = folder.resolveSibling("version.py");
    String binding = Tensor.class.getPackage().getImplementationVersion();
    if (binding == null || !Files.exists(file)) {
      return;
    }
    try {
      Matcher wheel =
          Pattern.compile("__version__ = .((\\d+\\.\\d+)\\.\\d+)").matcher(Files.readString(file));
      if (wheel.find() && !binding.startsWith(wheel.group(2) + ".")) {
        throw new IllegalArgumentException(
            """
            %s is of torch %s, but the binding is %s. Install that torch, or choose the binding in \
            Maven: it is 2.13 with -Dtorch=2.13, and 2.10 without."""
                .formatted(folder, wheel.group(1), binding));
      }
    } catch (IOException e) {
      throw new UncheckedIOException(e);
    }
  }
}
