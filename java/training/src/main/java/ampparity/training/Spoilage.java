package ampparity.training;

import java.io.IOException;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.EnumSet;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.TreeMap;
import org.bytedeco.javacpp.PointerScope;
import org.bytedeco.pytorch.Tensor;
import org.bytedeco.pytorch.global.torch;
import org.bytedeco.pytorch.global.torch.ScalarType;

/**
 * Tells the inf and NaN of a ruined run from those that are there by design, as in a mask. What the
 * file that is to be replaced has too is by design. python_ref/checkpoint/_spoilage.py has the same
 * rule.
 */
final class Spoilage {
  private static final int MOST_NAMED = 12;

  private enum Oddity {
    NAN,
    INF,
    MINUS_INF
  }

  private Spoilage() {}

  /**
   * Throws if these tensors would spoil the file. Where there is none to spoil, it warns of NaN.
   */
  static void keepAGoodFile(Path file, Map<String, Tensor> tensors) throws IOException {
    Map<String, Set<Oddity>> odd = new TreeMap<>();
    tensors.forEach((name, tensor) -> odd.put(name, odditiesOf(tensor)));
    odd.values().removeIf(Set::isEmpty);
    List<String> spoilt = odd.isEmpty() ? List.of() : spoiltSince(file, odd);
    if (!spoilt.isEmpty()) {
      throw new CheckpointException(
          file,
          "is kept as it was, since the new one would have inf or NaN in "
              + listed(spoilt)
              + ". Resume from the file, or save under another name.");
    }
    odd.values().removeIf(found -> !found.contains(Oddity.NAN));
    if (!odd.isEmpty()) {
      System.getLogger(Checkpoint.class.getName())
          .log(
              System.Logger.Level.WARNING,
              file + " is saved with NaN in " + listed(List.copyOf(odd.keySet())) + ".");
    }
  }

  private static List<String> spoiltSince(Path file, Map<String, Set<Oddity>> odd)
      throws IOException {
    try (SafetensorsReader old = SafetensorsReader.open(file)) {
      Map<String, SafetensorsReader.Entry> before = new TreeMap<>();
      old.entries().forEach((name, entry) -> before.put(unwrapped(name), entry));
      List<String> spoilt = new ArrayList<>();
      for (Map.Entry<String, Set<Oddity>> named : odd.entrySet()) {
        String name = unwrapped(named.getKey());
        if (!byDesign(name, old, before.get(name)).containsAll(named.getValue())) {
          spoilt.add(named.getKey());
        }
      }
      return spoilt;
    } catch (CheckpointException noGoodFileToKeep) {
      return List.of();
    }
  }

  /** A model that the old file does not have may bring masks. An optimizer never does. */
  private static Set<Oddity> byDesign(
      String name, SafetensorsReader old, SafetensorsReader.Entry entry) throws IOException {
    if (entry == null) {
      return name.startsWith("optimizer") ? Set.of() : Set.of(Oddity.INF, Oddity.MINUS_INF);
    }
    try (Tensor before = old.read(entry)) {
      return odditiesOf(before);
    }
  }

  /** A run may have been compiled or data-parallel in Python, and is still the same run. */
  private static String unwrapped(String name) {
    return name.replaceAll("(?<![^.])(module|_orig_mod)\\.", "");
  }

  private static Set<Oddity> odditiesOf(Tensor tensor) {
    Set<Oddity> found = EnumSet.noneOf(Oddity.class);
    try (PointerScope scope = new PointerScope()) {
      Tensor values = tensor.detach().to_dense();
      values = values.is_complex() ? torch.view_as_real(values.resolve_conj()) : values;
      if (!values.is_floating_point() || StoredType.of(values) == StoredType.F4) {
        return found;
      }
      // Few operators take float8.
      values = values.element_size() == 1 ? values.to(ScalarType.Float) : values;
      if (Double.isFinite(values.sum().item_double())) { // which needs no copy
        return found;
      }
      for (Oddity oddity : Oddity.values()) {
        Tensor places =
            switch (oddity) {
              case NAN -> values.isnan();
              case INF -> values.isposinf();
              case MINUS_INF -> values.isneginf();
            };
        if (places.any().item_bool()) {
          found.add(oddity);
        }
      }
      return found;
    }
  }

  private static String listed(List<String> names) {
    return String.join(", ", names.stream().limit(MOST_NAMED).toList());
  }
}
