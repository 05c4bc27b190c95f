package ampparity.training;

import java.io.IOException;
import java.io.InputStream;
import java.io.UncheckedIOException;
import java.nio.charset.StandardCharsets;
import java.util.ArrayList;
import java.util.List;
import java.util.Locale;
import java.util.Map;
import java.util.Set;
import java.util.concurrent.ConcurrentHashMap;
import java.util.function.Consumer;
import java.util.regex.Matcher;
import java.util.regex.Pattern;
import org.bytedeco.javacpp.Pointer;
import org.bytedeco.javacpp.PointerScope;
import org.bytedeco.pytorch.AliasInfo;
import org.bytedeco.pytorch.Argument;
import org.bytedeco.pytorch.Dispatcher;
import org.bytedeco.pytorch.IValue;
import org.bytedeco.pytorch.IValueVector;
import org.bytedeco.pytorch.OperatorHandle;
import org.bytedeco.pytorch.OperatorHandleOptional;
import org.bytedeco.pytorch.OperatorName;
import org.bytedeco.pytorch.Type.TypePtr;

/**
 * This is an overload of one of the operators in operators.txt, with its schema. It is looked up
 * once, and lives as long as the process.
 */
record AtenOperator(
    String name,
    OperatorHandle handle,
    List<Parameter> parameters,
    List<SchemaType> results,
    Consumer<IValueVector> preconditions) {

  /** Only a list has an {@code item}. Its name is the schema's, such as {@code Tensor?[]}. */
  record SchemaType(String name, boolean isOptional, SchemaType item, TypePtr inLibtorch) {
    boolean isTensor() {
      return name.equals("Tensor");
    }

    @Override
    public String toString() {
      return isOptional ? name + "?" : name;
    }
  }

  /** The default is null if it has none. */
  record Parameter(String name, SchemaType type, boolean isWritten, IValue byDefault) {}

  static final Set<String> ALLOWED = readAllowed();

  private static final Pattern NAME = Pattern.compile("aten::(\\w+)(?:\\.(\\w+))?");
  private static final Map<String, AtenOperator> FOUND = new ConcurrentHashMap<>();

  static AtenOperator named(Field op) {
    return FOUND.computeIfAbsent(op.text(), name -> find(op));
  }

  private static AtenOperator find(Field op) {
    Matcher name = NAME.matcher(op.text());
    boolean isListed = name.matches() && ALLOWED.contains(name.group(1));
    String overload = isListed && name.group(2) != null ? name.group(2) : "";
    // A schema does not tell the name of a dimension from a string, so only the overload can.
    boolean namesDimensions = overload.toLowerCase(Locale.ROOT).contains("name");
    op.require(isListed && !namesDimensions, "is " + op.quoted() + ", which is not allowed");
    try (PointerScope scope = new PointerScope()) {
      OperatorHandleOptional found =
          Dispatcher.singleton().findSchema(new OperatorName("aten::" + name.group(1), overload));
      op.require(found.has_value(), "is " + op.quoted() + ", which this libtorch does not have");
      OperatorHandle handle = forever(new OperatorHandle(found.get()));
      List<Parameter> parameters = parameters(handle.schema().arguments());
      return new AtenOperator(
          op.text(),
          handle,
          parameters,
          parameters(handle.schema().returns()).stream().map(Parameter::type).toList(),
          Preconditions.of(name.group(1), parameters.stream().map(Parameter::name).toList()));
    }
  }

  private static List<Parameter> parameters(Argument all) {
    List<Parameter> parameters = new ArrayList<>();
    for (long i = 0; all != null && i < all.limit(); i++) {
      Argument one = all.getPointer(i);
      AliasInfo alias = one.alias_info();
      parameters.add(
          new Parameter(
              nameOf(one),
              type(one.real_type().get().str().getString().replace("Sym", ""), one.type()),
              !Pointer.isNull(alias) && alias.isWrite(),
              one.default_value().has_value()
                  ? forever(new IValue(one.default_value().get()))
                  : null));
    }
    return List.copyOf(parameters);
  }

  /** The binding gives null for the empty name of a result. */
  static String nameOf(Argument argument) {
    return Pointer.isNull(argument.name()) ? "" : argument.name().getString();
  }

  /** The text is of the real type, in which a dtype is no int. Lists are made of the other. */
  private static SchemaType type(String text, TypePtr type) {
    boolean isOptional = text.endsWith("?");
    String name = isOptional ? text.substring(0, text.length() - 1) : text;
    SchemaType item = null;
    if (name.endsWith("[]")) {
      TypePtr list = isOptional ? type.get().containedType(0) : type;
      item = type(name.substring(0, name.length() - 2), list.get().containedType(0));
    }
    return new SchemaType(
        name.replace("Int", "int").replace("Bool", "bool").replace("Float", "float"),
        isOptional,
        item,
        forever(new TypePtr(type)));
  }

  private static <P extends Pointer> P forever(P pointer) {
    pointer.retainReference().deallocate(false);
    return pointer;
  }

  private static Set<String> readAllowed() {
    try (InputStream list = AtenOperator.class.getResourceAsStream("operators.txt")) {
      String text = new String(list.readAllBytes(), StandardCharsets.UTF_8);
      return Set.of(text.replaceAll("#.*", "").strip().split("\\s+"));
    } catch (IOException e) {
      throw new UncheckedIOException(e);
    }
  }
}
