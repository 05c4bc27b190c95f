package ampparity.training;

import java.nio.file.Files;
import java.nio.file.Path;
import java.util.HexFormat;
import org.bytedeco.javacpp.Loader;

/** Which libtorch the binding runs on. Python's bits need Python's build of it. */
public final class Libtorch {
  private static Path chosen;

  private Libtorch() {}

  /**
   * Runs on the libtorch in this folder, in the place of Maven's. Call it first in {@code main}.
   *
   * @param folder the {@code torch/lib} of a Python wheel that has the binding's version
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
    chosen = absolute;
  }
}
