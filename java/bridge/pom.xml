<?xml version="1.0" encoding="UTF-8"?>
<project xmlns="http://maven.apache.org/POM/4.0.0">
  <modelVersion>4.0.0</modelVersion>
  <parent>
    <groupId>ampparity</groupId>
    <artifactId>amp-parity</artifactId>
    <version>0.1.0</version>
    <relativePath>../../pom.xml</relativePath>
  </parent>
  <artifactId>javacpp-amp-bridge</artifactId>
  <name>JavaCPP AMP bridge</name>
  <description>AmpPort, and the driver through which the test bed reaches a JavaCPP port</description>

  <dependencies>
    <dependency>
      <groupId>ampparity</groupId>
      <artifactId>javacpp-amp</artifactId>
      <version>${project.version}</version>
    </dependency>
    <dependency>
      <groupId>com.google.code.gson</groupId>
      <artifactId>gson</artifactId>
      <version>${gson.version}</version>
    </dependency>
    <dependency>
      <groupId>net.java.dev.jna</groupId>
      <artifactId>jna</artifactId>
      <version>5.19.1</version>
    </dependency>
  </dependencies>
</project>
